// Turns the replicas' event logs into one story. Each logs what it sees of the others, so most things come twice.
import { bytes, counted, percent, whole } from "../../lib/format.js";

/** @import { Replica, RunEvent } from "../../lib/types.js" */

/** @typedef {"join" | "failure" | "heal" | "other"} IncidentKind */
/** @typedef {{kind: IncidentKind, replica: string, step: number, text: string}} Incident */

/**
 * What a restart went on from, if that is known.
 * @param {RunEvent} event
 * @returns {[IncidentKind, string] | null}
 */
function describeRecovery({ event, from, seconds, step, went_on_after: after = step }) {
  if (event !== "restart") return null;
  if (from === "shadows") return ["heal", `Went on from its shadows in ${seconds?.toFixed(2)} s, and lost no step`];
  if (from === "checkpoint") return ["heal", `Went back to its checkpoint of step ${whole(after)}`];
  return from === "start" ? ["heal", "Went back to the start, as it had no checkpoint"] : null;
}

/**
 * @param {RunEvent} event
 * @param {boolean} sizesDiffer Whether the number of ranks is worth saying.
 * @returns {[IncidentKind, string] | null}
 */
function describe({ event, from, reason, bytes: size, seconds, ranks, share }, sizesDiffer) {
  const onRanks = sizesDiffer && ranks ? ` on ${counted(ranks, "rank")}` : "";
  switch (event) {
    case "join":
      return ["join", `Joined${onRanks}`];
    case "loss":
      return ["failure", "Was lost, and the others went on"];
    case "refusal":
      return ["failure", `Was refused: ${reason}`];
    case "restart":
      return ["failure", `Started again${onRanks}: ${reason}`];
    case "heal":
      return ["heal", `Healed from ${from}: ${bytes(size)} in ${seconds?.toFixed(2)} s`];
    case "retry":
      return ["other", `Took the step again: ${reason}`];
    case "share":
      return ["other", `Now computes ${percent(share)} of each step`];
    case "save":
      return ["other", "Saved"];
    case "stop":
      return ["other", "Stopped"];
    case "resume":
      return ["other", "Resumed from its checkpoint"];
    case "finish":
      return ["other", "Finished"];
    default:
      return null;
  }
}

/**
 * @param {Replica[]} replicas
 * @returns {Incident[]} Oldest first.
 */
export function incidentsOf(replicas) {
  /** @type {Map<string, Incident>} */
  const incidents = new Map();
  const sizes = new Set(replicas.flatMap(({ events }) => events.flatMap(({ ranks }) => ranks ?? [])));
  for (const { name, events } of replicas) {
    // On joining, a replica logs a join for everyone who is already there. That is news only of itself.
    const ownJoins = new Set(events.filter((e) => e.event === "join" && e.replica === name).map(({ step }) => step));
    for (const event of events) {
      const { step, replica = name } = event;
      if (event.event === "join" && replica !== name && ownJoins.has(step)) continue;
      const isAlone = replicas.length === 1;
      for (const description of [describe(event, isAlone || sizes.size > 1), isAlone && describeRecovery(event)]) {
        if (!description) continue;
        const [kind, text] = description;
        incidents.set(JSON.stringify([replica, step, text]), { kind, replica, step, text });
      }
    }
  }
  const order = ["failure", "join", "heal", "other"];
  return [...incidents.values()].sort((a, b) => a.step - b.step || order.indexOf(a.kind) - order.indexOf(b.kind));
}
