// @ts-check
// Everything works without this. It adds refreshing, the theme switch and two shortcuts.
"use strict";

const REFRESH_MS = 2000;
const root = document.documentElement;
root.dataset.theme = localStorage.getItem("sendoff-theme") ?? "";

/** @param {string} id @returns {HTMLElement} */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {Element} part @returns {boolean} Whether replacing it would get in its reader's way. */
const isInUse = (part) =>
  part.contains(document.activeElement) ||
  part.querySelector("details[open]") !== null ||
  (getSelection()?.type === "Range" && part.contains(getSelection()?.anchorNode ?? null));

/** @returns {Promise<void>} */
async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(20000) });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && !isInUse(part) && !fresh.isEqualNode(part)) part.replaceWith(fresh);
  }
}

/** @param {HTMLElement} toggle @returns {Promise<never>} */
async function keepRefreshing(toggle) {
  toggle.hidden = false;
  toggle.onclick = () => {
    toggle.ariaPressed = String(toggle.ariaPressed !== "true");
    toggle.textContent = toggle.ariaPressed === "true" ? "Live" : "Paused";
  };
  for (;;) {
    await new Promise((wake) => setTimeout(wake, REFRESH_MS));
    if (document.hidden || toggle.ariaPressed !== "true") continue;
    const isCurrent = await refresh().then(() => true, () => false);
    toggle.classList.toggle("stale", !isCurrent);
    if (toggle.ariaPressed === "true") toggle.textContent = isCurrent ? "Live" : "Out of date";
  }
}

addEventListener("DOMContentLoaded", () => {
  element("theme").onclick = () => {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage.setItem("sendoff-theme", (root.dataset.theme = isDark ? "light" : "dark"));
  };
  document.getElementById("all")?.addEventListener("change", (event) => {
    for (const box of document.querySelectorAll("tbody input")) {
      /** @type {HTMLInputElement} */ (box).checked = /** @type {HTMLInputElement} */ (event.target).checked;
    }
  });
  if (document.querySelector("[data-live]")) keepRefreshing(element("live"));
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    document.querySelectorAll(".confirm[open]").forEach((open) => open.removeAttribute("open"));
  } else if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    /** @type {HTMLElement | null} */ (document.querySelector(".find input"))?.focus();
  }
});
