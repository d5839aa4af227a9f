const charts = JSON.parse(document.getElementById("charts").textContent);
const places = [...document.querySelectorAll(".chart")];
const [tip, reset] = ["tip", "reset"].map((id) => document.getElementById(id));
const options = { responsive: true, displaylogo: false, showTips: false, doubleClick: false, modeBarButtons: [["toImage"]] };
let zoom = null; // the iterations that all charts show, unless they show the whole run
const hiddenRuns = new Set();
const hiddenParts = charts.map(() => new Set());

function theme() {
  const style = getComputedStyle(document.body);
  const [faint, line, card, ink] = ["--faint", "--line", "--card", "--ink"].map((name) => style.getPropertyValue(name));
  const axis = { gridcolor: line, zerolinecolor: line, automargin: true, exponentformat: "e", minexponent: 4, fixedrange: true };
  const spike = { spikethickness: 1, spikecolor: faint, spikedash: "dot", spikemode: "across" };
  return {
    data: { scatter: [{ hoverinfo: "none" }], bar: [{ hoverinfo: "none" }] },
    layout: {
      font: { family: style.fontFamily, size: 11, color: faint },
      margin: { l: 40, r: 8, t: 22, b: 36 },
      paper_bgcolor: card,
      plot_bgcolor: card,
      showlegend: false,
      hovermode: "closest", // among thousands of points, only this lets the pointer reach a spike
      hoverdistance: -1,
      xaxis: { ...axis, ...spike, showgrid: false, zeroline: false, title: { standoff: 4, font: { size: 11 } } },
      yaxis: { ...axis, nticks: 6, ticklabelstandoff: 4 },
      modebar: { bgcolor: card, color: faint, activecolor: ink },
    },
  };
}

// The readings in view. Where a zoom falls between two, it is those.
function inView(trace, [from, to]) {
  const inside = trace.y.filter((value, at) => value !== null && trace.x[at] >= from && trace.x[at] <= to);
  const next = trace.x.findIndex((step) => step > to);
  return inside.length || next < 1 ? inside : trace.y.slice(next - 1, next + 1).filter((value) => value !== null);
}

// Plotly fits an axis to all the data, in view or not, and a constant to the range from -1 to 1.
function valueRange(chart, traces, iterations) {
  const isLog = chart.layout.yaxis.type === "log";
  let values = traces.filter((trace) => !trace.yaxis).flatMap((trace) => inView(trace, iterations));
  const isFlat = values.every((value) => value === values[0]);
  values = isLog ? values.map(Math.log10) : zoom && !isFlat ? values : [...values, ...chart.shows];
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
  if (low === high) return low ? [low - Math.abs(low) / 10, low + Math.abs(low) / 10] : [-0.05, 1.05];
  return [low - (high - low) / 20, high + (high - low) / 20];
}

function draw(at) {
  const chart = charts[at];
  const traces = chart.traces.filter(({ meta }) => !hiddenRuns.has(meta.run) && !hiddenParts[at].has(meta.part));
  const layout = { ...structuredClone(chart.layout), template: theme() };
  layout.shapes = layout.shapes?.filter((shape) => !hiddenRuns.has(shape.name));
  if (chart.shows) {
    const range = zoom ?? chart.layout.xaxis.range;
    const ticks = { tickformat: ",d", nticks: 6, dtick: range[1] - range[0] < 6 ? 1 : undefined };
    Object.assign(layout.xaxis, ticks, { range: [...range], fixedrange: false, showspikes: true });
    const [low, high] = (layout.yaxis.range = valueRange(chart, traces, range));
    if (layout.yaxis.type === "log") Object.assign(layout.yaxis, { tickformat: "~g", dtick: high - low > 1.5 ? Math.ceil((high - low) / 6) : undefined });
    if (layout.yaxis2) Object.assign(layout.yaxis2, { visible: false, fixedrange: true });
  }
  return Plotly.react(places[at], traces, layout, options);
}

const count = (value) => value.toLocaleString("en");
const number = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e9 ? count(Math.round(value)) : String(Number(value.toPrecision(4))));

// One chart at a time, the nearest first, so that those in sight do not wait for the rest.
let drawing = 0;
async function drawAll() {
  const own = ++drawing;
  delete document.body.dataset.drawn;
  if (reset) reset.hidden = !zoom;
  const distances = places.map((place) => Math.abs(place.getBoundingClientRect().top - innerHeight / 3));
  for (const at of [...charts.keys()].sort((a, b) => distances[a] - distances[b])) {
    const isNew = !places[at].on;
    await draw(at);
    if (isNew) listen(at);
    await new Promise((resolve) => setTimeout(resolve));
    if (own !== drawing) return;
  }
  document.body.dataset.drawn = "";
}

function zoomTo(range) {
  zoom = range;
  drawAll();
}

// A point's heading and lines. Other curves are quoted only where they have a reading at the very same iteration.
function describe(at, { data: trace, pointIndex, x, y }) {
  const named = (each, value) => `${each.name || charts[at].metric}: ${number(value)}`;
  const ofRun = (text) => [trace.name, text].filter(Boolean).join(", ");
  if (trace.type === "bar") return [ofRun(y), trace.text[pointIndex]];
  if (!charts[at].shows) return [ofRun(trace.text[pointIndex]), `KL ${number(x)}, score ${number(y)}`];
  if (trace.yaxis) return [ofRun(`iteration ${count(x)}`), trace.text[pointIndex]];
  if (trace.customdata) return [`mean of iterations ${trace.customdata[pointIndex].map(count).join("–")}`, named(trace, y)];
  const others = places[at].data.filter((each) => each !== trace && !each.yaxis && !each.customdata);
  const beside = others.map((each) => [each, each.y[each.x.indexOf(x)]]).filter(([, value]) => value != null);
  return [`iteration ${count(x)}`, [[trace, y], ...beside].map((pair) => named(...pair)).join("\n")];
}

function listen(at) {
  const place = places[at];
  place.on("plotly_hover", ({ points: [point], event }) => {
    describe(at, point).forEach((text, line) => (tip.children[line].textContent = text));
    tip.hidden = false;
    const { clientWidth, clientHeight } = document.documentElement;
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, clientWidth - tip.offsetWidth - 4), 0)}px`;
    const below = event.clientY + 14;
    tip.style.top = `${below + tip.offsetHeight < clientHeight ? below : Math.max(below - 28 - tip.offsetHeight, 0)}px`;
  });
  place.on("plotly_unhover", () => (tip.hidden = true));
  place.on("plotly_doubleclick", () => zoomTo(null));
  place.on("plotly_relayout", (change) => {
    if (charts[at].shows && Object.keys(change).some((key) => key.startsWith("xaxis.range"))) zoomTo([...place.layout.xaxis.range]);
  });
}

// A key's entry hides its curves, or shows them again.
function toggles(buttons, hidden) {
  for (const button of buttons) {
    button.addEventListener("click", () => {
      const wasHidden = hidden.delete(button.value);
      if (!wasHidden) hidden.add(button.value);
      button.ariaPressed = String(wasHidden);
      drawAll();
    });
  }
}

toggles(document.querySelectorAll(".heading button[value]"), hiddenRuns);
places.forEach((place, at) => toggles(place.parentElement.querySelectorAll("button[value]"), hiddenParts[at]));
reset?.addEventListener("click", () => zoomTo(null));
addEventListener("scroll", () => (tip.hidden = true));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
