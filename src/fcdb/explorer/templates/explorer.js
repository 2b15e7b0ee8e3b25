"use strict";
{% include "arrows.js" %}

// The address says all that is shown. Going to one asks the server for its panels, which arrive one
// at a time as HTML in which users' text is already escaped.
const main = document.querySelector("main");
const [working, step, stopped] = ["working", "step", "stopped"].map((id) => document.getElementById(id));
let request = null;
history.scrollRestoration = "manual";

async function* messagesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    yield* lines.filter(Boolean).map((line) => JSON.parse(line));
  }
}

// A long text scrolls in its own box, which moves only if the chosen token would be out of sight.
function scrollToChosen(text, top) {
  const at = text.querySelector(".chosen")?.offsetTop ?? top;
  text.scrollTop = at >= top && at < top + text.clientHeight - 20 ? top : at - text.clientHeight / 2;
}

// A panel takes the place of the last view's panel of the same id, and keeps its focus.
function place(html, previous) {
  const template = document.createElement("template");
  template.innerHTML = html;
  const panel = template.content.firstElementChild;
  const old = main.children.namedItem(panel.id);
  const focused = old?.contains(document.activeElement) ? document.activeElement.id : null;
  const scrolled = [...(old?.querySelectorAll(".text") ?? [])].map((text) => text.scrollTop);
  old?.remove();
  previous ? previous.after(panel) : main.prepend(panel);
  panel.querySelectorAll(".text").forEach((text, n) => scrollToChosen(text, scrolled[n] ?? 0));
  if (focused !== null) (document.getElementById(focused) ?? main).focus({ preventScroll: true });
  const title = panel.querySelector("h1")?.textContent;
  if (title) document.title = `${title} · fcdb`;
  return panel;
}

function markViews() {
  const here = new URL(location);
  for (const link of document.querySelectorAll("nav a")) {
    const url = new URL(link.href);
    const experiment = here.searchParams.get("experiment");
    url.search = new URLSearchParams({ ...(experiment && url.pathname !== "/" && { experiment }), token: here.searchParams.get("token") });
    link.href = url;
    link.ariaCurrent = [here.pathname, `${here.pathname}s`].includes(url.pathname) ? "page" : null;
  }
}

async function load() {
  request?.abort();
  const own = (request = new AbortController());
  const isNewView = main.dataset.view !== location.pathname.slice(1);
  if (isNewView) {
    if (main.contains(document.activeElement)) main.focus();
    main.replaceChildren();
  }
  main.dataset.view = location.pathname.slice(1);
  for (const panel of main.children) panel.classList.add("outdated");
  [main.ariaBusy, working.hidden, stopped.hidden, step.textContent] = [true, false, true, "Working"];
  markViews();
  let problem = "The explorer has stopped. Start it again, and use the address that it prints.";
  try {
    const response = await fetch(`/panels${location.pathname}${location.search}`, { signal: own.signal });
    let previous = null;
    if (response.status === 414) problem = "This is too long for an address. Shorten it.";
    for await (const message of response.ok ? messagesOf(response) : []) {
      if ("step" in message) {
        step.textContent = message.step || "Working";
        const bar = working.querySelector("progress");
        "share" in message ? (bar.value = message.share) : bar.removeAttribute("value");
      }
      if (message.panel) previous = place(message.panel, previous);
      if (message.error || message.done) problem = message.error;
      if (message.error) break;
    }
  } catch {
    if (own.signal.aborted) problem = "Cancelled.";
  }
  if (request !== own) return;
  // What was not renewed belongs to another address.
  for (const panel of main.querySelectorAll(".outdated")) panel.remove();
  const wasCancelFocused = working.contains(document.activeElement);
  [main.ariaBusy, working.hidden, stopped.hidden] = [false, true, !problem];
  stopped.querySelector("span").textContent = problem;
  if (wasCancelFocused) (problem ? stopped.querySelector("a") : main).focus();
  if (history.state?.scroll) scrollTo(0, history.state.scroll);
  history.replaceState(null, "");
}

function go(url) {
  history.replaceState({ scroll: scrollY }, "");
  if (url.href === location.href) history.replaceState(null, "");
  else history.pushState(null, "", url);
  load();
}

// Return an address with some arguments replaced. The token stays last, where it is easily swapped.
function withArguments(address, names, values) {
  const url = new URL(address, location);
  const token = url.searchParams.get("token");
  for (const name of [...names, "token"]) url.searchParams.delete(name);
  for (const [name, value] of [...values, ["token", token]]) if (value) url.searchParams.append(name, value);
  return url;
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  const item = event.target.closest("[data-sets]");
  if (item) {
    const values = new URLSearchParams(item.dataset.sets);
    focusItem(item);
    go(withArguments(location, values.keys(), values));
  } else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    go(new URL(link.href));
  }
});
document.addEventListener("submit", (event) => {
  const form = event.target;
  event.preventDefault();
  go(withArguments(form.getAttribute("action"), [...form.elements].map(({ name }) => name), new FormData(form)));
});
document.addEventListener("change", (event) => {
  if (event.target.matches("select, [type=checkbox]")) event.target.form.requestSubmit();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") request.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form?.requestSubmit();
});
document.getElementById("cancel").addEventListener("click", () => request.abort());
addEventListener("popstate", load);
load();
