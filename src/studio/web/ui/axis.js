// The arithmetic of charts.

/** @typedef {{low: number, high: number, ticks: number[]}} Axis */

/** The values come as 32-bit floats, in which 0.001 is a little more than 0.001. */
const SLACK = 1e-5;

/**
 * An axis that covers the range, with about `count` intervals of 1, 2 or 5 times a power of ten.
 * @param {number} least
 * @param {number} most
 * @param {number} count
 * @param {number} smallestStep
 * @returns {Axis}
 */
export function axisOver(least, most, count, smallestStep = 0) {
  const margin = most - least > 1e-9 * Math.abs(most) ? 0 : Math.abs(most) / 10 || 1;
  const [from, to] = [least === 0 ? 0 : least - margin, most + margin];
  const rough = Math.max(smallestStep, ((to - from) / count) * (1 - SLACK));
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const [first, last] = [Math.floor(from / step + SLACK), Math.ceil(to / step - SLACK)];
  const ticks = Array.from({ length: last - first + 1 }, (_, i) => Number(((first + i) * step).toPrecision(12)));
  return { low: first * step, high: last * step, ticks };
}

/**
 * An exponential moving average, corrected so that it starts at the first value.
 * @param {(number | null)[]} values
 * @param {number} weight From 0, for none, to below 1.
 */
export function smoothed(values, weight) {
  let sum = 0;
  let mass = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = weight * sum + value;
    mass = weight * mass + 1;
    return sum / mass;
  });
}

/**
 * @param {number[]} values
 * @param {number} target
 */
export function indexOfNearest(values, target) {
  return values.reduce((best, value, i) => (Math.abs(value - target) < Math.abs(values[best] - target) ? i : best), 0);
}
