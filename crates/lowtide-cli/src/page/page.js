// Shows the data-tip of whatever is under the pointer: a heading, and then rows of a label, a value and a colour.
const tip = document.getElementById("tip");

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children); // Strings become text, never markup.
  return made;
}

function row(line) {
  const [label, value, colour] = line.split("\t");
  const swatch = colour ? Object.assign(element("i"), { className: colour }) : "";
  return element("div", element("span", swatch, label), element("span", value));
}

function follow({ target, clientX, clientY }) {
  const text = target.dataset?.tip;
  tip.hidden = text === undefined;
  if (tip.hidden) return;
  const [heading, ...lines] = text.split("\n");
  tip.replaceChildren(element("b", heading), ...lines.map(row));
  tip.style.left = "0";
  const { width, height } = tip.getBoundingClientRect();
  const left = clientX + width + 32 < innerWidth ? clientX + 16 : clientX - width - 16;
  tip.style.left = `${Math.max(4, left)}px`;
  tip.style.top = `${Math.max(4, Math.min(clientY + 16, innerHeight - height - 4))}px`;
}

addEventListener("pointermove", follow);
addEventListener("pointerdown", follow);
addEventListener("scroll", () => (tip.hidden = true));
