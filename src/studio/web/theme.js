// The theme follows the system's until the button picks the other one.
import { icon } from "./ui/icon.js";

const STORE = "shardtune.theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const button = /** @type {HTMLButtonElement} */ (document.getElementById("theme"));

const systemTheme = () => (systemIsDark.matches ? "dark" : "light");
const currentTheme = () => localStorage.getItem(STORE) ?? systemTheme();

function apply() {
  const isDark = currentTheme() === "dark";
  document.documentElement.dataset.theme = currentTheme();
  button.setAttribute("aria-pressed", String(isDark));
  button.title = isDark ? "Switch to the light theme" : "Switch to the dark theme";
  button.replaceChildren(icon(isDark ? "sun" : "moon"));
}

button.addEventListener("click", () => {
  const other = currentTheme() === "dark" ? "light" : "dark";
  if (other === systemTheme()) localStorage.removeItem(STORE);
  else localStorage.setItem(STORE, other);
  apply();
});
systemIsDark.addEventListener("change", apply);
apply();
