/** Places boxes and routes wires, from the top down. dagre lays out each open graph by itself. */

import { type EdgeLabel, Graph, type GraphLabel, layout, type NodeLabel } from "@dagrejs/dagre";
import { boxSize, isTable, type Size, WIRE_LABEL_HEIGHT, wireLabel, wireLabelSize } from "./labels";
import type { Box, Outline, Wire } from "./outline";

const FRAME_MARGIN = 14;
const SPARE_PORT_GAP = 13;

export interface Point {
  x: number;
  y: number;
}

export interface PlacedBox extends Point, Size {
  box: Box;
  /** How many frames are around it. */
  depth: number;
  /** Each port's distance from the box's left side. */
  inlets: Map<string, number>;
  outlets: Map<string, number>;
  /** The inlets that have a wire. */
  wired: Set<string>;
}

export interface PlacedWire {
  wire: Wire;
  depth: number;
  points: Point[];
  label: Point & { text: string };
}

export interface Picture extends Size {
  boxes: PlacedBox[];
  wires: PlacedWire[];
}

export function laidOut({ boxes, wires }: Outline, depth = 0): Picture {
  const graph = new Graph<GraphLabel, NodeLabel, EdgeLabel>({ multigraph: true });
  // Many wires into one node come from far to the side, and need more room to turn.
  const isBusy = (box: Box) => wires.filter(({ target }) => target === box).length > 2;
  const ranksep = boxes.some((box) => box.kind === "node" && isBusy(box)) ? 44 : 24;
  graph.setGraph({ nodesep: 22, edgesep: 14, ranksep });
  const contents = new Map<Box, Picture>();
  const key = (box: Box) => `box ${box.id}`;
  for (const box of boxes) {
    const size = boxSize(box);
    if (box.contents) {
      const inner = laidOut(box.contents, depth + 1);
      contents.set(box, inner);
      size.width = Math.max(size.width, inner.width + 2 * FRAME_MARGIN);
      size.height += inner.height + 2 * FRAME_MARGIN;
    }
    graph.setNode(key(box), { ...size });
  }
  // Of two equally good orders, dagre takes the later, which would put q, k and v backwards.
  for (const wire of wires.toReversed()) {
    const label = { ...wireLabelSize(wire), labelpos: "c" as const };
    graph.setEdge(key(wire.source), key(wire.target), label, wire.id);
  }
  layout(graph, { useDynamic: false });

  const bends = new Map(
    wires.map((wire) => [wire, graph.edge(key(wire.source), key(wire.target), wire.id)]),
  );
  const path = (wire: Wire) => bends.get(wire)?.points?.slice(1, -1) ?? [];
  const placed = new Map(
    boxes.map((box): [Box, PlacedBox] => {
      const { x = 0, y = 0, width, height } = graph.node(key(box));
      const ports = portsAlong(box, width, wires, path);
      return [box, { box, depth, x: x - width / 2, y: y - height / 2, width, height, ...ports }];
    }),
  );
  const routed = wires.map((wire) => {
    const { x = 0, y = 0 } = bends.get(wire) ?? {};
    return {
      wire,
      depth,
      points: route(wire, path(wire), placed),
      label: { x, y, text: wireLabel(wire) },
    };
  });
  const { width = 0, height = 0 } = graph.graph();
  const picture = { width, height, boxes: [...placed.values()], wires: routed };
  for (const [box, inner] of contents) {
    const frame = placed.get(box) as PlacedBox;
    const [x, y] = [(frame.width - inner.width) / 2, frame.height - inner.height - FRAME_MARGIN];
    const inside = shifted(inner, frame.x + x, frame.y + y);
    picture.boxes.push(...inside.boxes);
    picture.wires.push(...inside.wires);
  }
  return picture;
}

export function shifted(picture: Picture, right: number, down: number): Picture {
  const moved = <P extends Point>(point: P): P => ({
    ...point,
    x: point.x + right,
    y: point.y + down,
  });
  const wires = picture.wires.map((each) => ({
    ...each,
    points: each.points.map(moved),
    label: moved(each.label),
  }));
  return { ...picture, boxes: picture.boxes.map(moved), wires };
}

/** In the order in which their wires arrive, so that those do not cross. */
function portsAlong(box: Box, width: number, wires: Wire[], path: (wire: Wire) => Point[]) {
  const arriving = wires.filter(({ target }) => target === box);
  const leaving = wires.filter(({ source }) => source === box);
  const from = new Map(arriving.map((wire) => [wire.inlet.key, path(wire).at(-1)?.x ?? 0]));
  const to = new Map(leaving.map((wire) => [wire.outlet, path(wire)[0]?.x ?? 0]));
  const spread = (ports: string[], wanted: Map<string, number>) => {
    const rank = (port: string) => wanted.get(port) ?? Number.MAX_SAFE_INTEGER;
    const sorted = ports.toSorted((a, b) => rank(a) - rank(b));
    return sorted.map((port, index) => [port, (width * (index + 1)) / (ports.length + 1)] as const);
  };
  const spare = box.inlets.filter(({ required, value }) => !required && value === null);
  const needed = box.inlets.filter((inlet) => !spare.includes(inlet)).map(({ key }) => key);
  const inCorner = spare.map(
    ({ key }, index) => [key, width - SPARE_PORT_GAP * (spare.length - index)] as const,
  );
  return {
    inlets: new Map([...spread(needed, from), ...inCorner]),
    outlets: new Map(spread(box.outlets, to)),
    wired: new Set(from.keys()),
  };
}

/** A wire goes straight down past each row of boxes, and turns only between rows. */
function route(wire: Wire, bends: Point[], placed: Map<Box, PlacedBox>): Point[] {
  const [source, target] = [placed.get(wire.source), placed.get(wire.target)] as [
    PlacedBox,
    PlacedBox,
  ];
  const middle = (box: PlacedBox) => box.y + box.height / 2;
  const reach = (y: number) => {
    const row = [...placed.values()].filter((box) => Math.abs(middle(box) - y) < 1);
    return Math.max(WIRE_LABEL_HEIGHT / 2, ...row.map((box) => box.height / 2));
  };
  const start = source.x + (source.outlets.get(wire.outlet) ?? 0);
  const end = target.x + (target.inlets.get(wire.inlet.key) ?? 0);
  return [
    { x: start, y: source.y + source.height },
    { x: start, y: middle(source) + reach(middle(source)) },
    ...(bends.length === 1 && isTable(wire.target) ? [] : bends).flatMap(({ x, y }) => [
      { x, y: y - reach(y) },
      { x, y: y + reach(y) },
    ]),
    { x: end, y: middle(target) - reach(middle(target)) },
    { x: end, y: target.y },
  ];
}

export function curveThrough(points: readonly Point[]): string {
  const steps = points.map(({ x, y }, index) => {
    const from = points[index - 1];
    if (!from) return `M${x},${y}`;
    const halfway = (from.y + y) / 2;
    return from.x === x ? `V${y}` : `C${from.x},${halfway} ${x},${halfway} ${x},${y}`;
  });
  return steps.join("");
}
