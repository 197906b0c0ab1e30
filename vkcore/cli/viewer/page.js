// Zooms, searches and explains the picture that picture.py drew. Names reach the page only through `textContent`.
"use strict";

const element = (id) => document.getElementById(id);
const view = element("view"), search = element("search"), picture = view.querySelector("svg");
const { width, height } = picture.viewBox.baseVal;
const cards = [...picture.querySelectorAll("g")], edges = [...picture.querySelectorAll("path")];
const texts = cards.map((card) => card.dataset.words.toLowerCase());
const ZOOM_STEP = 1.4, LARGEST_SCALE = 3, LEGIBLE_SCALE = 0.8, LEAST_DRAG = 4;
let scale = 1, isFitted = true, matches = [], position = 0;

// Zooming. The browser scrolls, so that its scroll bars, keys and touch gestures all work.

function resize(wanted) {
  const whole = Math.min(1, view.clientWidth / width, view.clientHeight / height);
  scale = Math.max(whole, Math.min(wanted, LARGEST_SCALE));
  picture.style.width = `${Math.floor(width * scale)}px`;
  picture.style.height = `${Math.floor(height * scale)}px`;
}

function middleOfView() {
  const { left, top } = view.getBoundingClientRect();
  return [left + view.clientWidth / 2, top + view.clientHeight / 2];
}

// The point of the picture that is at (x, y) in the window stays there.
function zoom(wanted, [x, y] = middleOfView()) {
  const before = picture.getBoundingClientRect();
  resize(wanted);
  const after = picture.getBoundingClientRect();
  view.scrollBy(
    after.left + ((x - before.left) * after.width) / before.width - x,
    after.top + ((y - before.top) * after.height) / before.height - y,
  );
  isFitted = false;
}

function fit() {
  zoom(Math.min(1, view.clientWidth / width), [0, view.getBoundingClientRect().top]);
  isFitted = true;
}

element("zoom-in").onclick = () => zoom(scale * ZOOM_STEP);
element("zoom-out").onclick = () => zoom(scale / ZOOM_STEP);
element("fit").onclick = fit;
new ResizeObserver(() => isFitted && fit()).observe(view);

view.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return; // A pinch on a touchpad also arrives with ctrlKey.
  event.preventDefault();
  const steps = Math.max(-1, Math.min(1, -event.deltaY / 40));
  zoom(scale * ZOOM_STEP ** steps, [event.clientX, event.clientY]);
}, { passive: false });

let press = null, isDragged = false;
view.onpointerdown = (event) => {
  const isOnScrollBar = event.target === view && (event.offsetX >= view.clientWidth || event.offsetY >= view.clientHeight);
  const isDrag = event.pointerType === "mouse" && event.button === 0 && !isOnScrollBar;
  press = isDrag ? { x: event.clientX, y: event.clientY, left: view.scrollLeft, top: view.scrollTop } : null;
  isDragged = false;
};
window.onpointermove = (event) => {
  if (!press) return;
  const right = event.clientX - press.x, down = event.clientY - press.y;
  isDragged ||= Math.hypot(right, down) >= LEAST_DRAG;
  if (isDragged) view.scrollTo(press.left - right, press.top - down);
};
window.onpointerup = () => {
  press = null;
};

// Choosing an op.

function choose(card) {
  for (const marked of picture.querySelectorAll(".chosen")) marked.classList.remove("chosen");
  element("details").hidden = !card;
  if (!card) return;
  const number = String(cards.indexOf(card));
  const entering = edges.filter((edge) => edge.dataset.to === number);
  const leaving = edges.filter((edge) => edge.dataset.from === number);
  // The readers of one op share a trunk, and each has a branch from it.
  const origins = new Set(entering.filter((edge) => edge.matches(".branch")).map((edge) => edge.dataset.from));
  const trunks = edges.filter((edge) => origins.has(edge.dataset.from) && edge.matches(".trunk"));
  for (const part of [card, ...entering, ...leaving, ...trunks]) part.classList.add("chosen");
  element("about").textContent = card.querySelector("title").textContent;
  link(element("sources"), "From ", entering.map((edge) => edge.dataset.from));
  link(element("readers"), "To ", leaving.map((edge) => edge.dataset.to).filter(Boolean));
}

function link(line, heading, numbers) {
  line.replaceChildren(numbers.length ? heading : "");
  for (const number of numbers) {
    const button = line.appendChild(document.createElement("button"));
    button.textContent = cards[number].querySelector(".op").textContent;
    button.onclick = () => goTo(cards[number]);
  }
}

function goTo(card) {
  if (scale < LEGIBLE_SCALE) zoom(1);
  const box = card.getBoundingClientRect(), [x, y] = middleOfView();
  view.scrollBy(box.left + box.width / 2 - x, box.top + box.height / 2 - y);
  choose(card);
}

view.onclick = (event) => {
  if (!isDragged) choose(event.target.closest("g"));
};

// Searching.

function showMatch(wanted) {
  position = matches.length ? (wanted + matches.length) % matches.length : 0;
  const nothing = search.value.trim() ? "No match" : "";
  element("found").textContent = matches.length ? `${position + 1} of ${matches.length}` : nothing;
  if (matches.length) goTo(matches[position]);
  else choose(null);
}

search.oninput = () => {
  const words = search.value.toLowerCase().match(/\S+/g);
  matches = cards.filter((card, at) => card.classList.toggle("found", !!words?.every((word) => texts[at].includes(word))));
  showMatch(0);
};
search.onkeydown = (event) => {
  if (event.key === "Enter") showMatch(position + (event.shiftKey ? -1 : 1));
};
