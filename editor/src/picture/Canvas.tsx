/** The picture, to pan, select in and wire up. React Flow does the pointing, and places nothing. */

import {
  Background,
  type Connection,
  type Edge,
  type EdgeProps,
  Handle,
  type Node,
  type NodeChangeset,
  type NodeProps,
  Panel,
  Position,
  ReactFlow,
  useReactFlow,
} from "@xyflow/react";
import { useMemo } from "react";
import { IconButton } from "../panels/Icon";
import { useEditor } from "../state/editor";
import { BoxDrawing, WireDrawing } from "./Drawings";
import { curveThrough, type PlacedBox, type PlacedWire } from "./layout";
import { useReveal } from "./viewport";

type BoxNode = Node<{ placed: PlacedBox }, "box">;
type WireEdge = Edge<{ placed: PlacedWire }, "wire">;

const HANDLE = 14;
/** React Flow takes an empty id for none, and a lone output has no name. */
const outletId = (outlet: string) => `.${outlet}`;

function BoxView({ data: { placed } }: NodeProps<BoxNode>) {
  const { shade, locked, actions } = useEditor();
  const { box, width, height } = placed;
  const handle = { isConnectable: !locked };
  return (
    <>
      <svg {...{ width, height }} aria-hidden>
        <BoxDrawing placed={placed} shade={shade} />
      </svg>
      {box.inner && (
        <button
          type="button"
          className="fold nopan"
          aria-label={`${box.contents ? "Fold" : "Open"} ${box.id}`}
          onClick={(event) => {
            event.stopPropagation();
            actions.toggle(box);
          }}
        />
      )}
      {[...placed.inlets].map(([id, left]) => (
        <Handle
          key={id}
          id={id}
          title={id}
          type="target"
          position={Position.Top}
          style={{ left }}
          {...handle}
        />
      ))}
      {[...placed.outlets].map(([name, left]) => (
        <Handle
          key={name}
          id={outletId(name)}
          title={name || "output"}
          type="source"
          position={Position.Bottom}
          style={{ left }}
          {...handle}
        />
      ))}
    </>
  );
}

function WireView({ data }: EdgeProps<WireEdge>) {
  if (!data) return null;
  return (
    <>
      <path className="reach" d={curveThrough(data.placed.points)} />
      <WireDrawing placed={data.placed} />
    </>
  );
}

const NODE_TYPES = { box: BoxView };
const EDGE_TYPES = { wire: WireView };

function toNode(placed: PlacedBox, selected: boolean): BoxNode {
  const { box, x, y, width, height, depth } = placed;
  const handle = (x: number, y: number) => ({
    x: x - HANDLE / 2,
    y: y - HANDLE / 2,
    width: HANDLE,
    height: HANDLE,
  });
  return {
    id: box.id,
    type: "box",
    data: { placed },
    position: { x, y },
    width,
    height,
    measured: { width, height },
    zIndex: 2 * depth + 1,
    selected,
    ariaLabel: box.id,
    handles: [
      ...[...placed.inlets].map(([id, x]) => ({
        id,
        type: "target" as const,
        position: Position.Top,
        ...handle(x, 0),
      })),
      ...[...placed.outlets].map(([name, x]) => ({
        id: outletId(name),
        type: "source" as const,
        position: Position.Bottom,
        ...handle(x, height),
      })),
    ],
  };
}

function toEdge(placed: PlacedWire, selected: boolean): WireEdge {
  const { id, source, outlet, target, inlet } = placed.wire;
  return {
    id,
    type: "wire",
    data: { placed },
    source: source.id,
    sourceHandle: outletId(outlet),
    target: target.id,
    targetHandle: inlet.key,
    zIndex: 2 * placed.depth,
    selected,
  };
}

export function Canvas() {
  const { picture, selection, select, boxById, actions } = useEditor();
  const { zoomIn, zoomOut } = useReactFlow();
  const fit = useReveal();
  const nodes = useMemo(
    () => picture.boxes.map((placed) => toNode(placed, selection.includes(placed.box.id))),
    [picture, selection],
  );
  const edges = useMemo(
    () => picture.wires.map((placed) => toEdge(placed, selection.includes(placed.wire.id))),
    [picture, selection],
  );

  const onNodesChange = (changes: NodeChangeset<BoxNode>) => {
    for (const change of changes) {
      if (change.type !== "select") continue;
      select((ids) => {
        const others = ids.filter((id) => id !== change.id && (!change.selected || boxById(id)));
        return change.selected ? [...others, change.id] : others;
      });
    }
  };
  const isValidConnection = ({ source, target }: Connection | WireEdge) =>
    source !== target && boxById(source)?.parent === boxById(target)?.parent;
  const onConnect = ({ source, sourceHandle, target, targetHandle }: Connection) => {
    const inlet = boxById(target)?.inlets.find(({ key }) => key === targetHandle);
    const output = sourceHandle === outletId("") ? "" : sourceHandle;
    if (inlet) actions.connect(inlet.socket, `${boxById(source)?.name}${output}`);
  };

  return (
    <ReactFlow
      {...{ nodes, edges, onNodesChange, isValidConnection, onConnect }}
      nodeTypes={NODE_TYPES}
      edgeTypes={EDGE_TYPES}
      onEdgeClick={(_, edge) => select(() => [edge.id])}
      onEdgeDoubleClick={actions.add}
      onNodeDoubleClick={(_, node) => actions.toggle(node.data.placed.box)}
      onPaneClick={() => select(() => [])}
      nodesDraggable={false}
      edgesFocusable={false}
      deleteKeyCode={null}
      multiSelectionKeyCode={["Shift", "Control", "Meta"]}
      zIndexMode="manual"
      elevateNodesOnSelect={false}
      zoomOnDoubleClick={false}
      panOnScroll
      minZoom={0.1}
    >
      <Background gap={18} />
      <Panel position="bottom-left" className="zoom">
        <IconButton icon="plus" label="Zoom in" onClick={() => zoomIn()} />
        <IconButton icon="minus" label="Zoom out" onClick={() => zoomOut()} />
        <IconButton icon="fit" label="Show it all" onClick={fit} />
      </Panel>
    </ReactFlow>
  );
}
