// Draws the plots of context, cache hits and cost at each step.

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Draws one bar for each step. All bars form one SVG path, which keeps long sessions fast. */
function bars(steps, value, top, abandoned) {
  const gap = steps.length > 100 ? 0 : 0.2;
  const outlines = steps.map((step, x) =>
    step.abandoned === abandoned && value(step)
      ? `M${x + gap / 2} 100v${-Math.max(1.5, (100 * value(step)) / top)}h${1 - gap}V100z`
      : "");
  return svg("path", { class: abandoned ? "abandoned" : "", d: outlines.join("") });
}

function drawPlots() {
  const { steps, summary: { spent } } = session;
  fill("plots");
  if (!steps.length) return;
  const highest = (value) => steps.reduce((most, step) => Math.max(most, value(step)), 0);
  const context = (step) => step.usage.input;
  const cost = (step) => step.cost ?? 0;
  const plots = [
    {
      name: "Context", value: context, top: highest(context), scale: short(highest(context)),
      overall: [short(highest(context)), "tokens at most"],
      at: (step) => [short(context(step)), "tokens"],
    },
    {
      name: "Cache hits", value: (step) => step.usage.cache_read / (context(step) || 1), top: 1, scale: "100%",
      overall: [percent(spent.usage.cache_read, spent.usage.input), `of ${short(spent.usage.input)} tokens`],
      at: (step) => [percent(step.usage.cache_read, context(step)), ""],
    },
    {
      name: "Cost", value: cost, top: highest(cost), scale: dollars(highest(cost)),
      overall: [spending(spent), "in all"],
      at: (step) => [dollars(step.cost), ""],
    },
  ];
  const slots = Math.max(steps.length, 8); // Keeps the bars narrow when there are few steps.
  const within = (index) => Math.max(0, Math.min(steps.length - 1, index));
  let chosen = 0;

  function choose(index) {
    if (index !== null) chosen = within(index);
    for (const { figure, unit, cursor, area, overall, at } of plots) {
      const [number, words] = index === null ? overall : at(steps[chosen]);
      figure.textContent = number;
      unit.textContent = index === null ? words : `${words} at step ${whole(chosen + 1)}`;
      cursor.setAttribute("x", index === null ? -slots : chosen);
      area.ariaValueNow = chosen + 1;
      area.ariaValueText = `${number} ${unit.textContent}`;
    }
  }

  for (const plot of plots) {
    plot.cursor = svg("rect", { width: 1, height: 100 });
    const drawn = [false, true].map((abandoned) => bars(steps, plot.value, plot.top, abandoned));
    const under = ({ clientX }) => {
      const { left, width } = plot.area.getBoundingClientRect();
      return Math.floor(((clientX - left) / width) * slots);
    };
    const open = () => goToRow(steps[chosen].seq);
    plot.area = el(
      "div.area",
      {
        tabIndex: 0, role: "slider", ariaLabel: `${plot.name} at each step`,
        ariaValueMin: 1, ariaValueMax: steps.length,
        onpointermove: (event) => choose(under(event)),
        onpointerleave: () => choose(null),
        onclick: (event) => (choose(under(event)), open()),
        onfocus: () => choose(chosen),
        onblur: () => choose(null),
        onkeydown(event) {
          const to = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: steps.length }[event.key];
          if (event.key === "Enter") open();
          if (to !== undefined) event.preventDefault(), choose(to);
        },
      },
      svg("svg", { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none" }, ...drawn, plot.cursor),
    );
    plot.figure = el("strong");
    plot.unit = el("span");
    byId("plots").append(el(
      "figure",
      el("figcaption", el("h2.label", plot.name), plot.figure, " ", plot.unit),
      el("div.scale", plot.top > 0 ? plot.scale : "–"),
      plot.area,
      el("div.axis",
        el("span", "step 1"),
        steps.some((step) => step.abandoned) && el("span.key", "abandoned"),
        el("span", steps.length === slots && whole(slots))),
    ));
  }
  choose(null);
}
