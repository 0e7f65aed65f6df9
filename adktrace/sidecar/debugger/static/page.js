// Behavior of every page: empty filters are omitted from URLs, rows are links, keyboard shortcuts, and polling.
"use strict";

const REFRESH_INTERVAL_MS = 1500;
const narrowViewport = matchMedia("(max-width: 760px)");

async function fetchPage(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(30_000) });
  // The sign-in has ended. Reloading shows the sign-in form, which returns to this page.
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(`GET ${url} returned HTTP ${response.status}.`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Keys that are typed in a form control, or with a modifier, are not shortcuts.
function isShortcut(event) {
  return !(event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select"));
}

function isUnmodifiedClick(event) {
  return !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
}

function collapseFiltersIfNarrow() {
  const isOpen = !narrowViewport.matches || document.querySelector(".filter-error") !== null;
  for (const filters of document.querySelectorAll(".filters")) filters.open = isOpen;
}

// Replacing an element would clear a selection in it, so its updates pause.
function hasSelectedText(element) {
  return !getSelection().isCollapsed && getSelection().containsNode(element, true);
}

function updatePauseNotice() {
  const isPaused = [...document.querySelectorAll("[data-auto-refresh]")].some(hasSelectedText);
  document.getElementById("paused").hidden = !(isPaused && document.querySelector("[data-live]"));
}

function updateElement(element, replacement) {
  if (hasSelectedText(element)) return;
  const focusedHref = element.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const openStates = [...element.querySelectorAll("details")].map((details) => details.open);
  replacement.querySelectorAll("details").forEach((details, index) => {
    details.open = openStates[index] ?? details.open;
  });
  if (element.isEqualNode(replacement)) return;
  element.className = replacement.className;
  element.toggleAttribute("data-live", replacement.hasAttribute("data-live"));
  element.replaceChildren(...replacement.childNodes);
  if (focusedHref) element.querySelector(`[href="${CSS.escape(focusedHref)}"]`)?.focus({ preventScroll: true });
}

async function refreshPage() {
  const url = location.href;
  const page = await fetchPage(url).catch(() => null);
  document.getElementById("stale").hidden = page !== null;
  if (!page || url !== location.href) return;
  for (const element of document.querySelectorAll("[data-auto-refresh]")) {
    const replacement = page.getElementById(element.id);
    if (!replacement) return location.reload();
    updateElement(element, replacement);
  }
  document.dispatchEvent(new Event("refreshed"));
}

async function pollWhileLive() {
  while (document.querySelector("[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MS));
    if (!document.hidden) await refreshPage();
  }
}

document.addEventListener("formdata", ({ formData }) => {
  const entries = [...formData];
  for (const [name] of entries) formData.delete(name);
  for (const [name, value] of entries) if (value !== "") formData.append(name, value);
});

document.addEventListener("click", (event) => {
  if (!isUnmodifiedClick(event) || event.target.closest("a") || !getSelection().isCollapsed) return;
  event.target.closest("tr")?.querySelector("a.row-link")?.click();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") return event.target.closest("input")?.blur();
  if (!isShortcut(event)) return;
  const target = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  const direction = { j: 1, k: -1 }[event.key];
  if (target) {
    event.preventDefault();
    target.matches("a") ? target.click() : target.focus();
  } else if (direction) {
    const links = [...document.querySelectorAll("a.row-link")];
    const index = links.findIndex((link) => link.closest("tr").contains(document.activeElement));
    links[Math.max(index + direction, 0)]?.focus();
  }
});

document.addEventListener("selectionchange", updatePauseNotice);
narrowViewport.addEventListener("change", collapseFiltersIfNarrow);
collapseFiltersIfNarrow();
pollWhileLive();
