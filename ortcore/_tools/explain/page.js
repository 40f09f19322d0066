// Searching, selecting and sorting. Names reach the page only as text nodes, never as markup.
"use strict";

const PAGE_ROWS = 100, SUMMARY_ROWS = 5, MIN_TEXT_ZOOM = 0.25;
const byId = (id) => document.getElementById(id);
const boxes = JSON.parse(byId("data").textContent);
const graph = byId("graph"), svg = graph.firstElementChild, search = byId("search");
const overview = byId("overview"), view = svg.viewBox.baseVal;
const steps = boxes.filter((box) => box.step !== null);
const total = sum(steps, "seconds");
let selected = null, matches = [], zoom = 1;

boxes.forEach((box, index) => {
  const links = [...box.nodes, ...box.inputs, ...box.outputs, ...box.weights];
  box.index = index;
  box.element = byId(`box${index}`);
  box.readers = [];
  box.marks = [box.kind === "kernel" ? "" : box.kind, box.lowered ? "lowered" : ""].join(" ").trim();
  box.text = [box.title, box.name, box.marks, box.device, box.type, box.operators,
    ...links.map((link) => link.name)].join(" ").toLowerCase();
  for (const link of box.inputs) boxes[link.box]?.readers.push(box);
});

function sum(items, key) {
  return items.reduce((sum, item) => sum + (item[key] ?? 0), 0);
}

function make(name, properties, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  for (const child of children.flat(2)) element.append(child);
  return element;
}

const button = (text, onclick) => make("button", { className: "link", onclick }, text);
const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 2 });
const share = (seconds) => `${(100 * seconds / total).toFixed(1)}%`;

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return seconds >= 1e-3 ? `${(seconds * 1e3).toFixed(2)} ms` : `${(seconds * 1e6).toFixed(1)} us`;
}

// The graph and its overview.

function measure() {
  const origin = svg.getBoundingClientRect();
  for (const box of boxes) {
    const { x, y, width, height } = box.element.getBoundingClientRect();
    box.x = x + width / 2 - origin.x;
    box.y = y + height / 2 - origin.y;
  }
}

function centreOn(x, y) {
  graph.scrollTo(x * zoom - graph.clientWidth / 2, y * zoom - graph.clientHeight / 2);
}

function setZoom(wanted) {
  const x = (graph.scrollLeft + Math.min(graph.clientWidth, view.width * zoom) / 2) / zoom;
  const y = (graph.scrollTop + graph.clientHeight / 2) / zoom;
  zoom = Math.min(Math.max(wanted, 0.02), 2);
  svg.setAttribute("width", view.width * zoom);
  svg.setAttribute("height", view.height * zoom);
  centreOn(selected?.x ?? x, selected?.y ?? y);
  redraw();
}

function redraw() {
  const middle = (graph.scrollTop + graph.clientHeight / 2) / zoom;
  const reach = zoom < MIN_TEXT_ZOOM ? 0 : graph.clientHeight / zoom;
  for (const box of boxes) box.element.classList.toggle("near", Math.abs(box.y - middle) < reach);
  drawOverview();
}

// The whole run in one strip: each step's time as a bar, the matches, and the part in view.
function drawOverview() {
  const width = overview.width = overview.clientWidth * devicePixelRatio;
  const height = overview.height = overview.clientHeight * devicePixelRatio;
  const pen = overview.getContext("2d"), style = getComputedStyle(overview);
  const ink = (colour, alpha) =>
    Object.assign(pen, { fillStyle: style.getPropertyValue(colour), globalAlpha: alpha });
  const scale = height / Math.max(view.height, graph.clientHeight / zoom);
  const thickness = Math.max(2 * devicePixelRatio, 30 * scale);
  const top = (box) => box.y * scale - thickness / 2;
  const slowest = steps.reduce((most, step) => Math.max(most, step.seconds), 0);
  const bar = (box, left, length) => pen.fillRect(left * width, top(box), length * width, thickness);
  ink("--dim", 0.25);
  for (const step of steps) bar(step, 0.85 * step.x / view.width, 0.15);
  ink("--hot", 1);
  for (const step of total ? steps : []) bar(step, 0, step.seconds / slowest);
  ink("--match", 1);
  for (const box of matches) bar(box, 0.7, 0.3);
  ink("--focus", 1);
  if (selected) bar(selected, 0, 1);
  const shown = Math.max(graph.clientHeight / zoom * scale, 4);
  ink("--focus", 0.2).fillRect(0, graph.scrollTop / zoom * scale, width, shown);
}

function highlight(box, isOn) {
  const edges = svg.querySelectorAll(`.from${box.index}, .to${box.index}`);
  for (const element of [box.element, ...edges]) element.classList.toggle("selected", isOn);
}

function select(box, isCentred = true) {
  if (selected) highlight(selected, false);
  selected = box;
  byId("details").replaceChildren(...(box ? describe(box) : []));
  byId("details").parentNode.scrollTop = 0;
  if (box) highlight(box, true);
  if (box && isCentred) centreOn(box.x, box.y);
  showCount();
  redraw();
}

function goTo(box) {
  select(box);
  graph.focus({ preventScroll: true });
  graph.parentNode.parentNode.scrollIntoView({ block: "nearest" });
}

function describe(box) {
  const facts = [...box.facts];
  if (box.seconds !== null) {
    facts.unshift(["Time", `${duration(box.seconds)} a run, ${share(box.seconds)}`]);
  }
  if (box.calls && box.calls !== 1) facts.push(["Calls", `${count(box.calls)} a run`]);
  if (box.kind === "copy") facts.unshift(["Route", box.operators]);
  const item = ({ name, type, box }) => make("li", {},
    box === null ? name : button(name, () => goTo(boxes[box])), make("code", {}, type));
  const list = (title, links) =>
    links.length ? [make("h4", {}, title), make("ul", {}, links.map(item))] : [];
  const readers = [...new Set(box.readers)].map(
    (reader) => ({ name: reader.name, type: reader.title, box: reader.index }));
  return [
    make("h3", {}, box.title, box.step === null ? "" : ` · step ${box.step}`),
    box.step === null ? make("ul", {}, item({ ...box, box: null })) : "",
    make("dl", {}, facts.map(([term, text]) => [make("dt", {}, term), make("dd", {}, text)])),
    ...list("Inputs", box.inputs),
    ...list("Outputs", box.outputs),
    ...list(box.nodes.length > 1 ? `${box.nodes.length} nodes` : "Node", box.nodes),
    ...list("Weights", box.weights),
    ...list("Read by", readers),
  ];
}

// Searching.

function find() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  // A click on an operator asks for exactly its steps.
  const exact = /^step:(.+)/.exec(search.value)?.[1];
  const found = boxes.filter((box) =>
    exact ? box.title === exact : words.every((word) => box.text.includes(word)));
  for (const box of matches) box.element.classList.remove("match");
  matches = words.length ? found : [];
  for (const box of matches) box.element.classList.add("match");
  stepTable.show(found.filter((box) => box.step !== null));
  select(matches[0] ?? null);
}

function showCount() {
  const position = matches.indexOf(selected) + 1;
  const text = position ? `${position} of ${matches.length}` : `${matches.length || "None"} found`;
  byId("found").textContent = search.value.trim() ? text : "";
}

function move(among, by) {
  const position = among.indexOf(selected);
  if (among.length) select(among.at((position < 0 ? Math.min(by, 0) : position + by) % among.length));
}

// Tables. A column has a title, a `key` to sort by, and may `format` its cells.

function makeTable(host, columns, sortedBy) {
  let rows = [], limit = PAGE_ROWS, isDescending = sortedBy.isLargestFirst;
  const body = make("tbody"), more = make("button", { className: "more" });
  const headings = columns.map((column) => make("th", { className: column.style ?? "" },
    button(column.title, () => {
      isDescending = column === sortedBy ? !isDescending : column.isLargestFirst;
      sortedBy = column;
      draw();
    })));

  function cell(column, row) {
    const value = row[column.key];
    const content = value === null ? "" : column.format?.(value, row) ?? value;
    const element = make("td", { className: column.style ?? "" }, content);
    if (column.format === share) element.style.setProperty("--share", share(value));
    return element;
  }

  function draw() {
    const compare = (a, b) =>
      typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b;
    const { key } = sortedBy, sign = isDescending ? -1 : 1;
    const sorted = [...rows].sort((a, b) => sign * compare(a[key], b[key])).slice(0, limit);
    body.replaceChildren(...sorted.map((row) => make("tr", {}, columns.map((c) => cell(c, row)))));
    const order = isDescending ? "descending" : "ascending";
    headings.forEach((th, index) => th.ariaSort = columns[index] === sortedBy ? order : null);
    more.textContent = `Show more of the ${count(rows.length)}`;
    more.hidden = rows.length <= limit;
  }

  more.onclick = () => { limit *= 4; draw(); };
  const table = make("table", {}, make("thead", {}, make("tr", {}, headings)), body);
  host.append(make("div", { className: "card" }, table), more);
  return { show(given) { rows = given; limit = PAGE_ROWS; draw(); } };
}

const number = (title, key, format = count) =>
  ({ title, key, format, style: "number", isLargestFirst: true });
const ifItVaries = (column) =>
  steps.some((step) => step[column.key] !== steps[0][column.key]) ? [column] : [];
const timeColumns = total ? [
  number("Time", "seconds", duration),
  { ...number("Share", "seconds", share), style: "number share" },
  ...ifItVaries(number("Calls", "calls")),
] : [];
const deviceColumns = ifItVaries({ title: "Device", key: "device" });

const order = { ...number("#", "step"), isLargestFirst: false };
const stepTable = makeTable(byId("steps"), [
  order,
  { title: "Step", key: "title", format: (title, box) => button(title, () => goTo(box)) },
  ...timeColumns,
  ...deviceColumns,
  { title: "Node", key: "name", style: "name wide" },
  { title: "Computes", key: "operators", style: "name" },
  { title: "Result", key: "type", style: "name" },
  { title: "Kind", key: "marks" },
], timeColumns[0] ?? order);
stepTable.show(steps);

function showOperator(title, { members }) {
  return button(title, () => {
    search.value = `step:${title}`;
    find();
    goTo(members[0]);
  });
}

const operators = [...Map.groupBy(steps, (step) => `${step.device} ${step.title}`).values()].map(
  (members) => ({
    members,
    title: members[0].title,
    device: members[0].device,
    steps: members.length,
    nodes: new Set(members.flatMap((step) => step.nodes.map((node) => node.name))).size,
    calls: sum(members, "calls"),
    seconds: sum(members, "seconds"),
  }));
const stepCount = number("Steps", "steps");
makeTable(byId("operators"), [
  { title: "Operator", key: "title", format: showOperator },
  ...deviceColumns,
  stepCount,
  number("Nodes", "nodes"),
  ...timeColumns,
], timeColumns[0] ?? stepCount).show(operators);

// What the panel shows while nothing is selected.

function ranking(title, rows, key, link, figure) {
  const ranked = rows.filter((row) => row[key]).sort((a, b) => b[key] - a[key]);
  const item = (row) => {
    const element = make("li", {}, link(row), make("span", {}, figure(row)));
    element.style.setProperty("--share", `${100 * row[key] / sum(rows, key)}%`);
    return element;
  };
  const list = make("ol", { className: key }, ranked.slice(0, SUMMARY_ROWS).map(item));
  return ranked.length ? [make("h4", {}, title), list] : [];
}

const toOperator = (row) => showOperator(row.title, row);
const toStep = (box) =>
  Object.assign(button(`#${box.step} ${box.title} ${box.name}`, () => goTo(box)), { title: box.name });
const timeOf = (row) => `${duration(row.seconds)} · ${share(row.seconds)}`;
const fused = (row) => `${count(row.nodes)} nodes → ${count(row.steps)}`;
const inNumpy = operators.filter((row) => row.members[0].kind === "numpy");
byId("summary").append(
  ...ranking("Where the time goes", operators, "seconds", toOperator, timeOf),
  ...ranking("Slowest steps", steps, "seconds", toStep, timeOf),
  ...ranking("NumPy steps", inNumpy, "steps", toOperator, (row) => count(row.steps)),
  ...ranking("Fused steps", operators.filter((row) => row.nodes > row.steps), "nodes", toOperator, fused),
);

// The mouse and the keyboard.

let dragged = 0;
graph.onpointerdown = () => { dragged = 0; };
svg.onpointermove = (event) => {
  if (event.buttons !== 1 || event.pointerType !== "mouse") return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  graph.scrollBy(-event.movementX, -event.movementY);
};
graph.onclick = (event) => {
  if (dragged < 5) select(boxes[event.target.closest(".box")?.id.slice(3)] ?? null, false);
};
overview.onpointerdown = overview.onpointermove = (event) => {
  if (event.buttons !== 1) return;
  overview.setPointerCapture(event.pointerId);
  const y = event.offsetY / overview.clientHeight * view.height;
  const distance = (box) => Math.abs(box.y - y);
  centreOn(boxes.reduce((best, box) => distance(box) < distance(best) ? box : best).x, y);
};
graph.onscroll = onresize = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
byId("larger").onclick = () => setZoom(zoom * 1.25);
byId("smaller").onclick = () => setZoom(zoom / 1.25);
byId("fit").onclick = () => setZoom(Math.min(graph.clientWidth / view.width, 1));
search.oninput = find;

function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    const isTyping = event.target === search && element !== search;
    if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

const nextMatch = (event) => move(matches, event.shiftKey ? -1 : 1);
const clearSearch = () => { search.value = ""; find(); };
onKeys(document, { "/": () => { search.focus(); search.select(); } });
onKeys(search, { Enter: nextMatch, Escape: clearSearch, ArrowDown: () => graph.focus() });
onKeys(graph, {
  ArrowDown: () => move(boxes, 1),
  ArrowUp: () => move(boxes, -1),
  Enter: nextMatch,
  Escape: () => selected ? select(null) : clearSearch(),
  "+": byId("larger").onclick,
  "=": byId("larger").onclick,
  "-": byId("smaller").onclick,
});

measure();
if (graph.clientWidth > 0.85 * view.width) byId("fit").click();
const inView = boxes.filter((box) => box.y < graph.clientHeight / 2).map((box) => box.x);
centreOn(inView.sort((a, b) => a - b)[inView.length >> 1] ?? 0, 0);
redraw();
