import { get } from "./lib/api.js";
import { byId } from "./lib/dom.js";
import { bytes, counted } from "./lib/format.js";
import { startRouter } from "./lib/router.js";
import { comparePage } from "./pages/compare.js";
import { dataPage } from "./pages/data/page.js";
import { manualPage } from "./pages/manual/page.js";
import { missingPage } from "./pages/missing.js";
import { newRunPage } from "./pages/new-run/page.js";
import { runPage } from "./pages/run/page.js";
import { runsPage } from "./pages/runs/page.js";
import { offerSignIn, signInFromAddress } from "./pages/sign-in.js";
import { showConnection } from "./ui/connection-banner.js";

/** @import { PageMaker, Route } from "./lib/router.js" */
/** @import { Studio } from "./lib/types.js" */

/** @type {Map<string, PageMaker>} */
const PAGES = new Map([
  ["runs", runsPage],
  ["data", dataPage],
  ["new", newRunPage],
  ["compare", comparePage],
  ["manual", manualPage],
]);

/** @param {Route} route */
function pageOf({ path: [section, id] }) {
  return section === "runs" && id ? runPage : (PAGES.get(section) ?? missingPage);
}

/** @param {Studio} studio */
function describeMachine(studio) {
  byId("machine").textContent = [
    `shardtune ${studio.version}`,
    counted(studio.cores, "core"),
    `${bytes(studio.memory_bytes)} of memory`,
    `${bytes(studio.free_disk_bytes)} of disk free`,
  ].join(" · ");
}

// The fragment holds the route, so the skip link must not change it.
byId("skip").addEventListener("click", (event) => {
  event.preventDefault();
  byId("main").focus();
});
showConnection(byId("connection"));
offerSignIn();
await signInFromAddress();
describeMachine(await get("/api/studio"));
startRouter(pageOf, missingPage);
