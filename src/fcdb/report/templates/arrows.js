// The items within an element marked data-arrows are one stop for Tab, so that one press leaves
// them. The arrow keys move among them, and Enter or Space clicks one.
function focusItem(item) {
  if (!item) return;
  for (const other of item.closest("[data-arrows]").querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
  item.tabIndex = 0;
  item.focus();
}

document.addEventListener("keydown", (event) => {
  const group = event.target.closest("[data-arrows]");
  if (!group || event.altKey || event.ctrlKey || event.metaKey) return;
  const items = [...group.querySelectorAll("[tabindex]")];
  const at = items.indexOf(event.target);
  const moves = { ArrowDown: at + 1, ArrowRight: at + 1, ArrowUp: at - 1, ArrowLeft: at - 1, Home: 0, End: items.length - 1 };
  if (Object.hasOwn(moves, event.key)) focusItem(items[moves[event.key]]);
  else if (["Enter", " "].includes(event.key)) event.target.dispatchEvent(new MouseEvent("click", { bubbles: true }));
  else return;
  event.preventDefault();
});
