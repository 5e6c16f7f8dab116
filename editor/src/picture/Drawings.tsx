/** Boxes and wires as SVG, which both the canvas and an exported picture are made of. */

import type { Cost } from "../api";
import { isReference } from "../model/scopes";
import { shown } from "../yaml/syntax";
import {
  countLabel,
  detailLabel,
  HEADER,
  headSize,
  isTable,
  LINE,
  notesOf,
  opLabel,
  smallTextWidth,
} from "./labels";
import { curveThrough, type PlacedBox, type PlacedWire } from "./layout";
import type { Box } from "./outline";

const FAMILIES: [RegExp, string][] = [
  [/^attention\./, "attention"],
  [/^(projection|convolution|embedding|positional)\./, "weights"],
  [/^activation\./, "activation"],
  [/norm$/, "norm"],
  [/^(objective|train\.loss)\./, "objective"],
];

function familyOf(box: Box): string {
  if (box.inner) return "block";
  return FAMILIES.find(([pattern]) => pattern.test(box.op))?.[1] ?? "other";
}

function shareOf(box: Box, shade: Cost | undefined): number {
  return (shade && box.kind === "node" && box.facts?.costs?.[shade].share) || 0;
}

interface BoxProps {
  placed: PlacedBox;
  /** The cost whose share colours it. */
  shade: Cost | undefined;
}

export function BoxDrawing({ placed, shade }: BoxProps) {
  const { box, width, height } = placed;
  const notes = notesOf(box);
  const share = shareOf(box, shade);
  const states = { open: box.contents, faulty: notes.length, bypassed: box.facts?.bypassed };
  const classes = Object.entries(states).flatMap(([state, holds]) => (holds ? [state] : []));
  const radius = box.kind === "node" || isTable(box) ? 7 : 11;
  return (
    <g className={["box", box.kind, familyOf(box), ...classes].join(" ")}>
      {box.count !== undefined &&
        [8, 4].map((offset) => (
          <rect
            key={offset}
            className="pass"
            x={offset}
            y={offset / 2}
            {...{ width, height }}
            rx={radius}
          />
        ))}
      <rect className="body" {...{ width, height }} rx={radius} />
      {share > 0 && (
        <rect
          className="shade"
          width={width}
          height={box.contents ? HEADER : height}
          rx={radius}
          fillOpacity={0.06 + 0.6 * share}
        />
      )}
      {box.kind === "node" && <Heading placed={placed} shade={shade} />}
      {isTable(box) && <Table box={box} width={width} />}
      {box.kind !== "node" && !isTable(box) && (
        <text className="name" x={width / 2} y={15} textAnchor="middle">
          {box.kind === "input" ? box.name : "output"}
        </text>
      )}
      {notes.map(({ text, kind }, line) => (
        <text
          key={line}
          className={`small ${kind}`}
          x={12}
          y={headSize(box).height + LINE * line + 9}
        >
          {text}
        </text>
      ))}
      <Ports placed={placed} />
    </g>
  );
}

function Heading({ placed: { box, width }, shade }: BoxProps) {
  const share = shareOf(box, shade);
  const count = countLabel(box);
  const badge = smallTextWidth(count) + 16;
  const percent = `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
  return (
    <>
      <rect className="stripe" x={5} y={8} width={3} height={HEADER - 16} rx={1.5} />
      <text x={14} y={17}>
        <tspan className="name">{box.name}</tspan>
        <tspan className="op" dx={7}>
          {opLabel(box)}
        </tspan>
      </text>
      <text className="small" x={14} y={33}>
        {shade && share ? `${percent} · ${box.facts?.costs?.[shade].text}` : detailLabel(box)}
      </text>
      {count && (
        <g transform={`translate(${width - 28 - badge},5)`}>
          <rect className="badge" width={badge} height={17} rx={8.5} />
          <text className="count" x={badge / 2} y={12.5} textAnchor="middle">
            {count}
          </text>
        </g>
      )}
      {box.inner && (
        <path
          className="chevron"
          d={`M${width - 20},${box.contents ? "16l5,-5l5,5" : "11l5,5l5,-5"}`}
        />
      )}
    </>
  );
}

function Table({ box, width }: { box: Box; width: number }) {
  return (
    <>
      <text className="name" x={14} y={18}>
        outputs
      </text>
      {box.inlets.map(({ key, type }, row) => (
        <g key={key} transform={`translate(0,${34 + LINE * row})`}>
          <text className="small strong" x={14}>
            {key}
          </text>
          <text className="small" x={width - 12} textAnchor="end">
            {type}
          </text>
        </g>
      ))}
    </>
  );
}

function Ports({ placed: { box, inlets, outlets, wired, height } }: { placed: PlacedBox }) {
  return (
    <>
      {box.inlets.map(({ key, value, required }) => {
        const x = inlets.get(key) ?? 0;
        const isConstant = value !== null && !isReference(value);
        const state = wired.has(key) || isConstant ? "" : required || value ? "loose" : "spare";
        const label = wired.has(key) || state === "spare" ? "" : shown(value) || key;
        return (
          <g key={key}>
            <circle className={`port ${state}`} cx={x} r={3} />
            {label && (
              <text className={`small ${state && "fault"}`} x={x} y={-7} textAnchor="middle">
                {label.length > 14 ? `${label.slice(0, 13)}…` : label}
              </text>
            )}
          </g>
        );
      })}
      {[...outlets].map(([name, x]) => (
        <circle key={name} className="port" cx={x} cy={height} r={3} />
      ))}
    </>
  );
}

export function WireDrawing({ placed: { wire, depth, points, label } }: { placed: PlacedWire }) {
  const width = smallTextWidth(label.text);
  return (
    <g className={wire.inlet.type ? "wire" : "wire unknown"}>
      <path className="line" d={curveThrough(points)} />
      {label.text && (
        <g transform={`translate(${label.x},${label.y})`}>
          <rect
            className={depth ? "plate framed" : "plate"}
            x={-width / 2}
            y={-6}
            width={width}
            height={12}
            rx={4}
          />
          <text className="type" y={3.5} textAnchor="middle">
            {label.text}
          </text>
        </g>
      )}
    </g>
  );
}
