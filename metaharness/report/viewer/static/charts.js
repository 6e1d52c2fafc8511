// Draws each canvas's `data-chart` with Chart.js, in the colours of the theme.

const COLOURS = 8;
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

const whiskers = {
  id: "whiskers",
  beforeDatasetsDraw(chart) {
    const { ctx, data, scales: { x, y } } = chart, taken = [];
    for (const dataset of data.datasets.filter((_, n) => chart.isDatasetVisible(n))) {
      for (const point of dataset.data.filter((each) => "low" in each)) {
        const at = x.getPixelForValue(point.x);
        const [low, high] = [point.low, point.high].map((value) => y.getPixelForValue(value));
        ctx.save();
        ctx.fillStyle = dataset.borderColor;
        const place = { left: at + 7, top: y.getPixelForValue(point.y) - 6 };
        while (taken.some(({ left, top }) => Math.abs(left - place.left) < 14 && Math.abs(top - place.top) < 11)) place.left += 14;
        taken.push(place);
        ctx.fillText(point.label, place.left, place.top);
        ctx.globalAlpha = 0.45;
        ctx.fillRect(at - 0.75, high, 1.5, low - high);
        for (const end of [low, high]) ctx.fillRect(at - 4, end - 0.75, 8, 1.5);
        ctx.restore();
      }
    }
  },
};

// A chart is drawn again only if its data or the theme has changed, and keeps the lines that were hidden.
function drawCharts(within) {
  Object.values(Chart.instances).forEach((chart) => chart.canvas.isConnected || chart.destroy());
  Chart.defaults.color = colour("dim");
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  for (const canvas of within.querySelectorAll("canvas[data-chart]")) {
    const old = Chart.getChart(canvas), drawn = colour("line") + canvas.dataset.chart;
    if (old?.drawn === drawn) continue;
    const hidden = old?.data.datasets.filter((_, n) => !old.isDatasetVisible(n)).map((each) => each.label) ?? [];
    old?.destroy();
    const spec = JSON.parse(canvas.dataset.chart);
    const value = (y) => (spec.percent ? `${+(100 * y).toFixed(1)}%` : brief(y));
    const grid = { color: colour("line") };
    const datasets = spec.series.map(({ label, kind, points }, n) => {
      const own = colour(kind === "dots" ? "dim" : `series-${n % COLOURS}`);
      const pointRadius = kind !== "line" ? ({ raw }) => (raw && "low" in raw ? 4 : 0) : points.length < 30 ? 2 : 0;
      const line = { showLine: kind !== "dots", stepped: kind === "steps", borderWidth: 2 };
      return { label, hidden: hidden.includes(label), data: points, borderColor: own, backgroundColor: own, pointRadius, clip: false, ...line };
    });
    const said = ({ raw, dataset }) =>
      "low" in raw
        ? `Candidate ${raw.label}: ${value(raw.y)} (${value(raw.low)} to ${value(raw.high)})`
        : `${dataset.label}: ${value(raw.y)} at ${spec.x} ${raw.x}`;
    const highest = Math.max(0, ...spec.series.flatMap((each) => each.points.map((point) => point.high ?? 0)));
    new Chart(canvas, {
      type: "scatter",
      data: { datasets },
      plugins: [whiskers],
      options: {
        animation: false,
        maintainAspectRatio: false,
        layout: { padding: { top: 12, right: 18 } },
        interaction: { mode: "nearest", intersect: false },
        onClick: (event, _, chart) => {
          const [hit] = chart.getElementsAtEventForMode(event.native, "nearest", { intersect: true }, false);
          const href = hit && datasets[hit.datasetIndex].data[hit.index].href;
          if (href) location.hash = href;
        },
        plugins: {
          legend: { position: "bottom", labels: { usePointStyle: true, boxHeight: 6 } },
          tooltip: { callbacks: { label: said } },
        },
        scales: {
          x: { grid, beginAtZero: !spec.whole, title: { display: true, text: spec.x }, ticks: { callback: brief, maxTicksLimit: 7, ...(spec.whole && { precision: 0 }) } },
          y: { grid, beginAtZero: true, suggestedMax: highest, ticks: { callback: value, maxTicksLimit: 6 } },
        },
      },
    }).drawn = drawn;
  }
}
