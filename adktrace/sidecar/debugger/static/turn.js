// The turn page: selects and collapses steps. Without this script each row is still a link to its step.
"use strict";

const pane = document.getElementById("pane");
const collapsedRowIds = new Set();

const getRows = () => [...document.querySelectorAll("[role=treeitem]")];
const getSelectedRow = () => document.querySelector("[role=treeitem][aria-selected=true]");
const getLevel = (row) => Number(row.getAttribute("aria-level"));

function updateRowVisibility() {
  let collapsedLevel = Infinity;
  for (const row of getRows()) {
    row.hidden = getLevel(row) > collapsedLevel;
    if (!row.hidden) collapsedLevel = collapsedRowIds.has(row.id) ? getLevel(row) : Infinity;
    if (row.hasAttribute("aria-expanded")) row.setAttribute("aria-expanded", !collapsedRowIds.has(row.id));
  }
}

function setCollapsed(row, isCollapsed) {
  isCollapsed ? collapsedRowIds.add(row.id) : collapsedRowIds.delete(row.id);
  updateRowVisibility();
}

async function selectRow(row) {
  if (!row) return;
  if (row.hidden) {
    collapsedRowIds.clear();
    updateRowVisibility();
  }
  for (const other of getRows()) {
    other.setAttribute("aria-selected", other === row);
    other.tabIndex = other === row ? 0 : -1;
  }
  row.focus();
  history.replaceState(null, "", row.href);
  const page = await fetchPage(`/pane?turn=${pane.dataset.turn}&step=${row.id.replace("step-", "")}`).catch(() => null);
  // Another row may have been selected during the request.
  if (row.id !== getSelectedRow().id) return;
  if (!page) return location.reload();
  pane.replaceChildren(...page.body.childNodes);
  pane.scrollTop = 0;
}

document.addEventListener("click", async (event) => {
  const spanId = event.target.closest("[data-step]")?.dataset.step;
  const row = spanId ? document.getElementById(`step-${spanId}`) : event.target.closest("[role=treeitem]");
  if (!row || !isUnmodifiedClick(event)) return;
  event.preventDefault();
  if (event.target.closest(".toggle") && row.hasAttribute("aria-expanded")) {
    return setCollapsed(row, !collapsedRowIds.has(row.id));
  }
  await selectRow(row);
  if (getComputedStyle(pane).position !== "sticky") pane.scrollIntoView();
});

document.addEventListener("keydown", (event) => {
  const row = getSelectedRow();
  if (!row || !isShortcut(event)) return;
  const visibleRows = getRows().filter((other) => !other.hidden || other === row);
  const index = visibleRows.indexOf(row);
  const selectNext = () => selectRow(visibleRows[index + 1]);
  const selectPrevious = () => selectRow(visibleRows[index - 1]);
  const isAncestor = (other, otherIndex) => otherIndex < index && getLevel(other) < getLevel(row);
  const selectParent = () => selectRow(visibleRows.findLast(isAncestor));
  const expanded = row.getAttribute("aria-expanded");
  const treeActions = event.target.closest("[role=tree]") && {
    ArrowDown: selectNext,
    ArrowUp: selectPrevious,
    ArrowLeft: () => (expanded === "true" ? setCollapsed(row, true) : selectParent()),
    ArrowRight: () => (expanded === "false" ? setCollapsed(row, false) : expanded && selectNext()),
    Home: () => selectRow(visibleRows[0]),
    End: () => selectRow(visibleRows.at(-1)),
  };
  const action = { j: selectNext, k: selectPrevious, ...treeActions }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});

document.addEventListener("refreshed", updateRowVisibility);
// Findings and scores stay in view, unless the link names a step that no finding is about.
const linkedSpanId = new URLSearchParams(location.search).get("step");
const mayScroll = !document.querySelector(linkedSpanId ? `.signal-list [data-step="${CSS.escape(linkedSpanId)}"]` : ".signal-list");
if (mayScroll && getSelectedRow()?.getBoundingClientRect().bottom > innerHeight && getComputedStyle(pane).position === "sticky") {
  getSelectedRow().scrollIntoView({ block: "center" });
}
