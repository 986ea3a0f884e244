// Which steps each replica took, and what happened to it.
import { get, runUrl, send } from "../../lib/api.js";
import { arrange, fill, h, ifChanged, set, setText, viewsByKey } from "../../lib/dom.js";
import { whole } from "../../lib/format.js";
import { axisOver } from "../../ui/axis.js";
import { card, liveTable } from "../../ui/blocks.js";
import { button, enable } from "../../ui/controls.js";
import { emptyState, notice, toast } from "../../ui/feedback.js";
import { manualLink } from "../../ui/manual-link.js";
import { isActive } from "../../ui/run-status.js";
import { incidentsOf } from "./incidents.js";

/** @import { Replica } from "../../lib/types.js" */
/** @import { Incident, IncidentKind } from "./incidents.js" */
/** @import { TabMaker } from "./page.js" */

const MOST_LISTED = 100;

/** @param {IncidentKind} kind */
const marker = (kind) => h("span", `marker ${kind}`);

/**
 * @param {HTMLElement} element
 * @param {number} fraction
 */
function placed(element, fraction) {
  element.style.left = `${100 * fraction}%`;
  return element;
}

/**
 * @param {string} name
 * @param {() => Promise<void>} onKill
 */
function lane(name, onKill) {
  const [title, state] = [h("strong"), h("span", "help")];
  const track = h("div", { class: "track", role: "img" });
  const kill = button("Kill", onKill, "small");
  set(kill, { "aria-label": `Kill ${name}` });

  const draw = ifChanged(
    (/** @type {Replica["spans"]} */ spans, /** @type {Incident[]} */ incidents, /** @type {number} */ end) => {
      const bars = spans.map(([first, last]) => {
        const bar = placed(
          h("span", { class: "span", title: `Steps ${whole(first)} to ${whole(last)}` }),
          (first - 1) / end,
        );
        bar.style.width = `${(100 * (last - first + 1)) / end}%`;
        return bar;
      });
      const markers = incidents.map(({ kind, step, text }) =>
        placed(h("span", { class: `marker ${kind}`, title: `${text} (after step ${whole(step)})` }), step / end),
      );
      const taken = spans.map(([first, last]) => `${first} to ${last}`).join(", ");
      set(track, { "aria-label": `${name} took ${taken ? `steps ${taken}` : "no steps"}` });
      fill(track, bars, markers);
    },
  );
  const element = h("div", "lane", h("div", "", title, state), track, kill);
  return { element, title, state, kill, draw };
}

function history() {
  const element = h("div", "incidents");
  const listed = liveTable("Events");
  const nothing = h("p", "muted", "Nothing has happened yet.");
  const update = ifChanged((/** @type {Incident[]} */ incidents, /** @type {boolean} */ areSeveral) => {
    const who = (/** @type {string} */ name) => (areSeveral ? [name] : []);
    const rows = incidents
      .slice(-MOST_LISTED)
      .map(({ kind, replica, step, text }) => [whole(step), ...who(replica), h("span", "named", marker(kind), text)]);
    listed.update(["After step", ...who("Replica"), "What happened"], rows.reverse());
    arrange(element, [rows.length > 0 ? listed.element : nothing]);
  });
  return { element, update };
}

/** @type {TabMaker} */
export function replicasTab({ id, signal, refresh }) {
  /** @type {Replica[]} */
  let replicas = [];
  const laneOf = viewsByKey((name) =>
    lane(name, async () => {
      const index = replicas.findIndex((replica) => replica.name === name);
      await send("POST", runUrl(id, `/replicas/${index}/kill`), {});
      toast(`Killed ${name}. It starts again by itself, and heals.`);
      await refresh();
    }),
  );
  const [element, lanes, ticks, hint] = [h("div", "stack"), h("div"), h("div", "ticks"), h("p", "muted")];
  const legend = h(
    "div",
    "legend",
    h("span", "", h("span", "swatch colour-0"), "Training"),
    h("span", "", marker("join"), "Joined"),
    h("span", "", marker("failure"), "Failed"),
    h("span", "", marker("heal"), "Recovered"),
  );
  const timeline = card(
    ["Timeline", legend],
    hint,
    h("div", "", lanes, h("div", "lane", h("span", "help", "Step"), ticks)),
  );
  const events = history();
  const eventsCard = card("Events", events.element);
  const alone = notice(
    "info",
    "Any failure and recovery shows here. On two or more processes, a run that loses one starts again by itself. ",
    manualLink("fault-tolerance", "", "How a run survives failures"),
  );
  const notYet = emptyState(
    "There is no timeline yet",
    "Once the run trains, its steps, failures and recoveries show here.",
  );

  const showTicks = ifChanged((/** @type {number} */ end) => {
    const steps = axisOver(0, end, 6, 1).ticks.filter((step) => step <= end);
    fill(ticks, ...steps.map((step) => placed(h("span", "", whole(step)), step / end)));
  });

  return {
    element,
    async update(run) {
      ({ replicas } = await get(runUrl(id, "/timeline"), signal));
      const incidents = incidentsOf(replicas);
      const end = Math.max(1, ...replicas.map(({ spans }) => spans.at(-1)?.[1] ?? 0), incidents.at(-1)?.step ?? 0);
      const canKill = isActive(run) && replicas.length > 1;
      const hasSpare = replicas.filter(({ alive }) => alive).length > 1;
      const shown = replicas.map(({ name, alive, spans }) => {
        const view = laneOf(name);
        const own = incidents.filter(({ kind, replica }) => replica === name && kind !== "other");
        view.draw(spans, own, end);
        setText(view.title, replicas.length > 1 ? name : "This run");
        setText(view.state, alive ? "Alive" : isActive(run) ? "Down" : "Ended");
        view.kill.hidden = !canKill;
        enable(view.kill, alive && hasSpare && run.status === "running");
        return view.element;
      });
      arrange(lanes, shown);
      showTicks(end);
      events.update(incidents, replicas.length > 1);
      timeline.classList.toggle("killable", canKill);
      hint.hidden = !canKill;
      setText(hint, "Kill a replica to see the others go on. It comes back and catches up, and no sample is lost.");
      arrange(
        element,
        replicas.length === 0 ? [notYet] : [...(replicas.length > 1 ? [] : [alone]), timeline, eventsCard],
      );
    },
  };
}
