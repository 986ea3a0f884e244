// Lists as an override has them: [a, "b, c"]. Inside quotes, a quote is written twice.

const ITEM = /(?:^|,) *(?:"((?:[^"]|"")*)" *(?=,|$)|'((?:[^']|'')*)' *(?=,|$)|([^,]*))/g;

/** @param {string[]} items */
export function listText(items) {
  const texts = items.map((item) => (/,|^[ '"]|[ '"]$/.test(item) ? `"${item.replaceAll('"', '""')}"` : item));
  return `[${texts.join(",")}]`;
}

/**
 * A value without brackets is one item.
 * @param {string} value
 */
export function itemsIn(value) {
  if (!value.startsWith("[") || !value.endsWith("]")) return [value.trim()];
  return [...value.slice(1, -1).matchAll(ITEM)].map(
    ([, double, single, plain]) => double?.replaceAll('""', '"') ?? single?.replaceAll("''", "'") ?? plain.trim(),
  );
}
