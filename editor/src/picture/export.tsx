/** The picture as an SVG file that needs no style sheet. */

import { flushSync } from "react-dom";
import { createRoot } from "react-dom/client";
import type { Cost } from "../api";
import { BoxDrawing, WireDrawing } from "./Drawings";
import type { Picture } from "./layout";

const MARGIN = 24;
const PAINT = ["fill", "fill-opacity", "stroke", "stroke-width", "stroke-dasharray", "opacity"];
const FONT = ["font-family", "font-size", "font-weight"];

function Whole({ picture, shade }: { picture: Picture; shade: Cost | undefined }) {
  const [x, y] = [-picture.width / 2 - MARGIN, -MARGIN];
  const [width, height] = [picture.width + 2 * MARGIN, picture.height + 2 * MARGIN];
  const depths = [...new Set(picture.boxes.map(({ depth }) => depth))].sort((a, b) => a - b);
  return (
    <svg {...{ width, height }} viewBox={`${x} ${y} ${width} ${height}`}>
      <title>A model drawn by Plait</title>
      <rect className="paper" {...{ x, y, width, height }} />
      {depths.map((depth) => (
        <g key={depth}>
          {picture.wires
            .filter((placed) => placed.depth === depth)
            .map((placed) => (
              <WireDrawing key={placed.wire.id} placed={placed} />
            ))}
          {picture.boxes
            .filter((placed) => placed.depth === depth)
            .map((placed) => (
              <g key={placed.box.id} transform={`translate(${placed.x},${placed.y})`}>
                <BoxDrawing placed={placed} shade={shade} />
              </g>
            ))}
        </g>
      ))}
    </svg>
  );
}

export function downloadSvg(picture: Picture, shade: Cost | undefined, name: string): void {
  const stage = document.body.appendChild(document.createElement("div"));
  const root = createRoot(stage);
  flushSync(() => root.render(<Whole picture={picture} shade={shade} />));
  for (const element of stage.querySelectorAll("rect, circle, path, text, tspan")) {
    const style = getComputedStyle(element);
    for (const property of element instanceof SVGTextContentElement ? [...PAINT, ...FONT] : PAINT) {
      element.setAttribute(property, style.getPropertyValue(property));
    }
  }
  const svg = new XMLSerializer().serializeToString(stage.firstChild as Node);
  root.unmount();
  stage.remove();

  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
  link.download = `${name}.svg`;
  link.click();
  URL.revokeObjectURL(link.href);
}
