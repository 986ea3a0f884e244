// Asks for the token in front of whatever page is open, so that nothing on it is lost.
import { ApiError, send } from "../lib/api.js";
import { signedOut } from "../lib/connection.js";
import { h } from "../lib/dom.js";
import { field, form, submitButton } from "../ui/controls.js";
import { errorSlot } from "../ui/feedback.js";

const error = errorSlot();

/** @param {string} token */
async function signIn(token) {
  try {
    await send("POST", "/api/login", { token });
    error.clear();
    signedOut.clear();
  } catch (failure) {
    const isRefused = failure instanceof ApiError && failure.status === 401;
    error.show(isRefused ? "That is not this studio’s token." : failure);
  }
}

/** Takes the token of a link such as /#token=…, and leaves it neither in the address nor in the tab's history. */
export async function signInFromAddress() {
  if (!location.hash.startsWith("#token=")) return;
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token") ?? "";
  history.replaceState(null, "", location.pathname);
  await signIn(token);
}

export function offerSignIn() {
  const token = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const content = form(
    { class: "stack" },
    () => signIn(token.value.trim()),
    h("img", { src: "icon.svg", alt: "", width: 40, height: 40 }),
    h("h2", "", "Sign in to the studio"),
    field("Token", token, "It is in the address that “shardtune studio” printed when it started."),
    error.element,
    submitButton("Sign in"),
  );
  const dialog = h("dialog", { class: "sign-in", "aria-label": "Sign in", closedby: "none" }, content);
  function follow() {
    token.value = "";
    if (signedOut.isPresent) dialog.showModal();
    else dialog.close();
  }
  signedOut.addEventListener("change", follow);
  dialog.addEventListener("close", follow);
  addEventListener("hashchange", signInFromAddress);
  document.body.append(dialog);
}
