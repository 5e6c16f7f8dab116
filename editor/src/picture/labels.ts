/** The words on boxes and wires, and the room that they take. */

import type { Box, Wire } from "./outline";

export const HEADER = 42;
export const LINE = 15;
export const WIRE_LABEL_HEIGHT = 12;
const PILL = 22;
const NODE_WIDTH = 260;
const LETTER = 6.7;
const SMALL_LETTER = 5.9;
/** A wire keeps its room while its type is unknown, so that a mistake moves little. */
const WIRE_LABEL_WIDTH = 150;
const MOST_LINES = 4;

export interface Size {
  width: number;
  height: number;
}

export interface Note {
  text: string;
  kind: "fault" | "hint";
}

export function opLabel(box: Box): string {
  const body = box.choice?.kind === "op" && box.inner?.length === 2 ? box.inner[1] : undefined;
  return box.count !== undefined && body ? body : box.op;
}

export function countLabel(box: Box): string {
  return box.count === undefined ? "" : `× ${box.count || "?"}`;
}

export function costLabel({ facts }: Box): string {
  const costs = Object.values(facts?.costs ?? {});
  return costs.flatMap(({ amount, text }) => (amount ? [text] : [])).join(" · ");
}

/** A node's second line: its costs, or if it has none, as much of its config as fits. */
export function detailLabel(box: Box): string {
  if (box.facts?.bypassed) return "switched off";
  const config = Object.entries(box.facts?.values ?? {}).map(([key, value]) => `${key} ${value}`);
  const fits = (_: string, index: number) =>
    smallTextWidth(config.slice(0, index + 1).join(" · ")) < NODE_WIDTH - 24;
  return costLabel(box) || (box.inner ? "" : config.filter(fits).join(" · "));
}

/** Whether it lists its inlets with their types, which their wires then leave out. */
export function isTable(box: Box): boolean {
  return box.kind === "outputs" && (!box.scope.length || box.inlets.length > 1);
}

export function wireLabel({ target, inlet, reference }: Wire): string {
  const output = reference.split(".").slice(1).join(".");
  return isTable(target) ? "" : [output, inlet.type].filter(Boolean).join(": ");
}

export function wireLabelSize(wire: Wire): Size {
  const width = Math.max(WIRE_LABEL_WIDTH, smallTextWidth(wireLabel(wire)));
  return { width: isTable(wire.target) ? 1 : width, height: WIRE_LABEL_HEIGHT };
}

export function smallTextWidth(text: string): number {
  return text.length * SMALL_LETTER;
}

/** Its first mistake and the hint, as lines that fit. */
export function notesOf(box: Box): Note[] {
  const [fault, ...others] = [...box.faults, ...box.faultsInside];
  if (!fault) return [];
  const inside = fault.nodes.find((id) => id.startsWith(`${box.id}.`));
  const where = inside && !box.faults.length ? `${inside.slice(box.id.length + 1)}: ` : "";
  const lines = (text: string, kind: Note["kind"]) =>
    wrapped(text).map((line) => ({ text: line, kind }));
  return [
    ...lines(where + fault.message, "fault"),
    ...lines(fault.hint, "hint"),
    ...lines(others.length ? `and ${others.length} more` : "", "hint"),
  ];
}

function wrapped(text: string): string[] {
  const letters = Math.floor((NODE_WIDTH - 24) / SMALL_LETTER);
  const lines =
    text.match(new RegExp(`\\S.{0,${letters - 1}}(?=\\s|$)|\\S{${letters}}`, "g")) ?? [];
  return lines.length > MOST_LINES ? [...lines.slice(0, MOST_LINES - 1), "…"] : lines;
}

/** Of all but its notes and its contents. */
export function headSize(box: Box): Size {
  if (isTable(box)) {
    const rows = box.inlets.map(({ key, type }) => smallTextWidth(key + type) + 48);
    return { width: Math.max(NODE_WIDTH, ...rows), height: 30 + LINE * rows.length };
  }
  if (box.kind !== "node")
    return { width: Math.max(64, box.name.length * LETTER + 28), height: PILL };
  const title = (box.name + opLabel(box) + countLabel(box)).length * LETTER + (box.inner ? 76 : 36);
  return {
    width: Math.max(NODE_WIDTH, title, smallTextWidth(costLabel(box)) + 24),
    height: HEADER,
  };
}

/** Of all but its contents. */
export function boxSize(box: Box): Size {
  const [head, notes] = [headSize(box), notesOf(box)];
  if (!notes.length) return head;
  return { width: Math.max(head.width, NODE_WIDTH), height: head.height + LINE * notes.length + 6 };
}
