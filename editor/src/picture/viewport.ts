import { type Rect, useReactFlow, useViewportStore } from "@xyflow/react";
import { useEffect, useEffectEvent } from "react";
import { useEditor } from "../state/editor";

const MARGIN = 20;
/** Below this, the words are too small to read, so a larger graph is shown from its top. */
const LEAST_READABLE = 0.62;

/** Moves the view to what the editor asks to be shown. It gives the function that shows it all. */
export function useReveal(): () => void {
  const { picture, spotlight } = useEditor();
  const flow = useReactFlow();
  const width = useViewportStore((view) => view.width);
  const height = useViewportStore((view) => view.height);
  const whole = { x: -picture.width / 2, y: 0, width: picture.width, height: picture.height };

  const frame = (area: Rect, leastZoom: number) => {
    const [across, down] = [(width - 2 * MARGIN) / area.width, (height - 2 * MARGIN) / area.height];
    const zoom = Math.min(1, Math.max(leastZoom, Math.min(across, down)));
    const x = width / 2 - (area.x + area.width / 2) * zoom;
    const y = Math.max(MARGIN, (height - area.height * zoom) / 2) - area.y * zoom;
    flow.setViewport({ x, y, zoom });
  };
  const reveal = useEffectEvent((wanted: typeof spotlight) => {
    const area = picture.boxes.find(({ box }) => box.id === wanted.id) ?? whole;
    if (wanted.fit) return frame(area, LEAST_READABLE);
    const { x, y, zoom } = flow.getViewport();
    const [left, top] = [area.x * zoom + x, area.y * zoom + y];
    if (
      left < 0 ||
      top < 0 ||
      left + area.width * zoom > width ||
      top + area.height * zoom > height
    ) {
      flow.setCenter(area.x + area.width / 2, area.y + area.height / 2, { zoom });
    }
  });
  const isReady = flow.viewportInitialized && width > 0;
  useEffect(() => {
    if (isReady) reveal(spotlight);
  }, [isReady, spotlight]);
  return () => frame(whole, 0.1);
}
