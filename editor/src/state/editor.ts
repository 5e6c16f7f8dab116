/** All that the page knows, which its parts read through `useEditor`. */

import { createContext, use, useMemo, useRef, useState, useSyncExternalStore } from "react";
import type { Conditions, Cost, Op } from "../api";
import { Catalogue, type Choice } from "../model/catalogue";
import { ModelFile } from "../model/file";
import { laidOut, shifted } from "../picture/layout";
import { flattened, outline } from "../picture/outline";
import { Refusal } from "../yaml/syntax";
import { type Actions, actionsOf } from "./actions";
import { type Checked, useCheck } from "./check";
import type { Session } from "./session";

export interface Start {
  session: Session;
  ops: Op[];
  checked: Checked;
}

export type Dialog =
  | { kind: "picker"; title: string; onlyOps?: boolean; pick: (choice: Choice) => void }
  | {
      kind: "name";
      title: string;
      about: string;
      verb: string;
      initial: string;
      accept: (name: string) => unknown;
    }
  | { kind: "conflict" };

export function useEditorState({ session, ops, checked }: Start) {
  const draft = useSyncExternalStore(session.subscribe, session.current);
  const [conditions, setConditions] = useState<Conditions>({});
  const [check, isChecking] = useCheck(checked, draft.text, conditions, draft.document.name);
  const [file, isReadable] = useFile(draft.text, check.parents);
  const [open, setOpen] = useState<ReadonlySet<string>>(new Set());
  const [selection, select] = useState<readonly string[]>([]);
  const [shade, setShade] = useState<Cost>();
  const [dialog, setDialog] = useState<Dialog>();
  const [notice, setNotice] = useState<{ text: string; count: number }>();
  /** What the canvas is to bring into view, or with `fit`, to fill itself with. */
  const [spotlight, setSpotlight] = useState({ id: "", fit: true });

  const catalogue = useMemo(() => new Catalogue(file, ops), [file, ops]);
  const [{ boxes, wires }, picture] = useMemo(() => {
    const root = outline({ file, catalogue, check, open });
    const placed = laidOut(root);
    // About its middle, so that it stays in view as it grows wider.
    return [flattened(root), shifted(placed, -placed.width / 2, 0)] as const;
  }, [file, catalogue, check, open]);

  return {
    ...{ session, draft, conditions, setConditions, check, isChecking, file, catalogue, picture },
    ...{
      setOpen,
      selection,
      select,
      shade,
      setShade,
      dialog,
      setDialog,
      notice,
      spotlight,
      setSpotlight,
    },
    notify: (text: string) => setNotice((last) => ({ text, count: (last?.count ?? 0) + 1 })),
    boxes,
    boxById: (id: string) => boxes.find((box) => box.id === id),
    selectedBoxes: boxes.filter(({ id }) => selection.includes(id)),
    selectedWire: wires.find(({ id }) => selection.includes(id)),
    isDirty: draft.text !== draft.document.text,
    locked: draft.document.readOnly || !isReadable,
  };
}

/** While the text is not YAML, as it is being typed, the last one that was stays on the canvas. */
function useFile(text: string, parents: readonly string[] | undefined): [ModelFile, boolean] {
  const last = useRef<ModelFile>(undefined);
  const file = useMemo(() => {
    try {
      return ModelFile.of(text, parents);
    } catch (error) {
      if (error instanceof Refusal) return undefined;
      throw error;
    }
  }, [text, parents]);
  last.current = file ?? last.current ?? ModelFile.of("");
  return [last.current, file !== undefined];
}

export type EditorState = ReturnType<typeof useEditorState>;
export type Editor = EditorState & { actions: Actions };

export const EditorContext = createContext<Editor | undefined>(undefined);

export function withActions(state: EditorState): Editor {
  return { ...state, actions: actionsOf(state) };
}

export function useEditor(): Editor {
  return use(EditorContext) as Editor;
}
