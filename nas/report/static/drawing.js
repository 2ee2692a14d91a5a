// Shapes, drawn layer by layer.

import { svg } from "./dom.js";

const ROW = 20;
const MOST_HEIGHT = 480;
const GUTTER = 40;
const COLUMN = 84;
const GAP = 6;

const COLUMNS = [
  { title: "width", kind: "width", size: (layer) => layer.width, label: (layer) => layer.width },
  {
    title: "d_ff",
    kind: "feed-forward",
    size: ({ d_ff, experts = 1 }) => d_ff * experts,
    label: ({ d_ff, experts = 1 }) => (experts > 1 ? `${experts} × ${d_ff}` : d_ff),
  },
  {
    title: "Q/KV × size",
    kind: "attention",
    size: ({ kv_heads, head_dim }) => kv_heads * head_dim,
    label: ({ heads, kv_heads, head_dim }) => `${heads}/${kv_heads} × ${head_dim}`,
  },
];

/** The largest size in each column, so that these shapes can be drawn to one scale. */
export function commonScale(shapes) {
  const layers = shapes.flatMap((shape) => shape.layers);
  const [width, ...others] = COLUMNS.map(({ size }) => Math.max(...layers.map(size)));
  return [Math.max(width, ...shapes.map((shape) => shape.d_model)), ...others];
}

const middle = (column) => GUTTER + column * (COLUMN + GAP) + COLUMN / 2;
const text = (x, y, content, kind = null) => svg("text", { x, y, class: kind }, content);

function bar(column, share, y, height, kind) {
  const width = Math.max(2, share * COLUMN);
  return svg("rect", {
    x: middle(column) - width / 2,
    y: y + height * 0.06,
    width,
    height: height * 0.88,
    rx: 2,
    class: kind,
  });
}

export function layerDrawing({ layers, d_model }, scale) {
  const height = Math.min(ROW, MOST_HEIGHT / layers.length);
  const labelEvery = Math.ceil(12 / height);
  const bottom = 2 * ROW + layers.length * height;

  const embedding = (name, y) => [
    text(GUTTER / 2, y + ROW / 2, name, "muted"),
    bar(0, d_model / scale[0], y, ROW, "embedding"),
    text(middle(0), y + ROW / 2, d_model),
  ];
  const top = (index) => 2 * ROW + index * height;
  const bars = (layer, index) =>
    svg(
      "g",
      { class: "layer" },
      svg(
        "title",
        {},
        `Layer ${index + 1}: ${Object.entries(layer)
          .map((entry) => entry.join(" "))
          .join(", ")}`,
      ),
      COLUMNS.map(({ size, kind }, column) =>
        bar(column, size(layer) / scale[column], top(index), height, kind),
      ),
    );
  const labels = (layer, index) =>
    index % labelEvery === 0 && [
      text(GUTTER / 2, top(index) + height / 2, index + 1, "muted"),
      COLUMNS.map(({ label }, column) => text(middle(column), top(index) + height / 2, label(layer))),
    ];

  const label = `Layers of widths ${layers.map((layer) => layer.width).join(", ")}`;
  return svg(
    "svg",
    {
      class: "drawing",
      viewBox: `0 0 ${GUTTER + 3 * (COLUMN + GAP)} ${bottom + ROW}`,
      role: "img",
      "aria-label": label,
    },
    COLUMNS.map(({ title }, column) => text(middle(column), ROW / 2, title, "muted")),
    embedding("embed", ROW),
    layers.map(bars),
    layers.map(labels),
    embedding("head", bottom),
  );
}

/** The layers' widths alone, small enough for a row of a table. */
export function silhouette({ layers }, [widest]) {
  const step = Math.min(6, 32 / layers.length);
  const top = (32 - step * layers.length) / 2;
  const path = layers.map(({ width }, index) => {
    const length = (40 * width) / widest;
    return `M${20 - length / 2} ${top + index * step}h${length}v${step * 0.8}h${-length}z`;
  });
  return svg(
    "svg",
    { class: "silhouette", viewBox: "0 0 40 32", "aria-hidden": "true" },
    svg("path", { d: path.join("") }),
  );
}
