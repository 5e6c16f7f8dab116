/** What the buttons and the keys do, to whatever is selected. */

import { ChangedOnDisk } from "../api";
import type { Choice } from "../model/catalogue";
import * as edits from "../model/edits";
import { ModelFile } from "../model/file";
import { groupNodes } from "../model/grouping";
import { freshName } from "../model/scopes";
import { downloadSvg } from "../picture/export";
import { type Box, childId } from "../picture/outline";
import { type Data, keys, type Mapping } from "../yaml/data";
import { Refusal } from "../yaml/syntax";
import type { EditorState } from "./editor";

export type Actions = ReturnType<typeof actionsOf>;

let clipboard: Mapping = {};

export function actionsOf(state: EditorState) {
  const { session, selectedBoxes, selectedWire, select, setDialog, notify } = state;
  // Of a selection across frames, only the outermost graph's nodes are acted on.
  const here = selectedBoxes[0] ?? selectedWire?.target;
  const [scope, parent] = [here?.scope ?? [], here?.parent ?? ""];
  const nodes = selectedBoxes.filter((box) => box.kind === "node" && box.parent === parent);
  const latest = () => ModelFile.of(session.current().text, state.check.parents);
  const copied = () =>
    Object.fromEntries(nodes.map(({ name, path }) => [name, state.file.get(path) ?? null]));

  /** One step of the history. It gives whether the change could be made. */
  function edit(change: (file: ModelFile) => ModelFile): boolean {
    if (state.locked) return false;
    try {
      session.write(change(latest()).text);
      return true;
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      notify(error.message);
      return false;
    }
  }

  /** An edit that makes nodes, which are then the selection. */
  function create(change: (file: ModelFile) => [ModelFile, string | string[]]): boolean {
    return edit((file) => {
      const [changed, names] = change(file);
      const ids = [names].flat().map((name) => childId(parent, name));
      select(ids);
      state.setSpotlight({ id: ids[0] ?? "", fit: false });
      return changed;
    });
  }

  function pick(title: string, then: (choice: Choice) => void, onlyOps = false): void {
    if (!state.locked) setDialog({ kind: "picker", title, pick: then, onlyOps });
  }

  function add(): void {
    if (selectedWire) {
      const { inlet, reference, target } = selectedWire;
      const title = `Insert between ${reference} and ${target.kind === "node" ? target.name : inlet.key}`;
      pick(title, (choice) =>
        create((file) => edits.insertNode(file, inlet.socket, reference, choice)),
      );
      return;
    }
    const isSource = selectedBoxes.length === 1 && here?.kind !== "outputs";
    const source = isSource ? [here?.name, here?.outlets[0]].filter(Boolean).join(".") : undefined;
    const title = source ? `Add a node that reads ${source}` : "Add a node";
    pick(title, (choice) => create((file) => edits.addNode(file, scope, choice, source)));
  }

  function replace(): void {
    const [node] = nodes;
    if (!node || nodes.length > 1) return;
    pick(`Replace ${node.op} in ${node.name}`, (choice) => {
      const owners = node.slot && choice.kind !== "slot" ? [node.path, [node.slot]] : [node.path];
      const had = owners.flatMap((owner) => keys(state.file.get([...owner, "config"])));
      const lost = had.filter((key) => !choice.config.some(({ name }) => name === key));
      if (edit((file) => edits.replaceOp(file, node, choice)) && lost.length) {
        notify(`Left out, since ${choice.id} has no such key: ${lost.join(", ")}.`);
      }
    });
  }

  function rename(box: Box, name: string): void {
    const renamed = (file: ModelFile) =>
      box.kind === "input"
        ? edits.renameInput(file, box.scope, box.name, name)
        : edits.renameNode(file, box, name);
    if (!edit(renamed)) return;
    const moved = (id: string) =>
      `${id}.`.startsWith(`${box.id}.`) ? childId(box.parent, name) + id.slice(box.id.length) : id;
    select((ids) => ids.map(moved));
    state.setOpen((open) => new Set([...open].map(moved)));
  }

  function remove(): void {
    const removed = (file: ModelFile) =>
      selectedWire
        ? edits.connect(file, selectedWire.inlet.socket, null)
        : nodes.reduce(edits.deleteNode, file);
    if (edit(removed)) select([]);
  }

  function group(): void {
    if (!nodes.length || state.locked) return;
    setDialog({
      kind: "name",
      title: "Group into a definition",
      about: "It takes the place of the selection, and can be used again like any op.",
      verb: "Group",
      initial: freshName(state.file, scope, "group"),
      accept: (name) => {
        const grouped = groupNodes(latest(), nodes, name);
        create(() => [grouped, name]);
      },
    });
  }

  function toggle(box: Box): void {
    if (!box.inner) return;
    state.setOpen(
      (open) => new Set(box.contents ? [...open].filter((id) => id !== box.id) : [...open, box.id]),
    );
    state.setSpotlight({ id: box.contents ? box.parent : box.id, fit: true });
  }

  /** Selects a node, and opens the frames around it. */
  function show(id: string): void {
    const names = id.split(".");
    const frames = names.slice(1).map((_, index) => names.slice(0, index + 1).join("."));
    state.setOpen((open) => new Set([...open, ...frames]));
    select([id]);
    state.setSpotlight({ id, fit: false });
  }

  const stem = () => state.draft.document.name.replace(/^.*\/|\.ya?ml$/g, "");

  function saveAs(): void {
    if (state.draft.document.readOnly) return;
    const isOwn = state.draft.document.path !== null;
    setDialog({
      kind: "name",
      title: "Save a copy",
      about: "It goes into ./conf/model, where plait run finds it by this name.",
      verb: "Save",
      initial: isOwn ? `${stem()}_2` : `my_${stem().replace(/^my_/, "")}`,
      accept: (name) => session.save(name),
    });
  }

  async function save(): Promise<void> {
    if (state.draft.document.path === null) return saveAs();
    await session.save().catch((error: Error) => {
      if (error instanceof ChangedOnDisk) setDialog({ kind: "conflict" });
      else notify(error.message);
    });
  }

  function copy(): void {
    if (nodes.length) clipboard = copied();
  }

  return {
    ...{ edit, pick, add, replace, rename, remove, group, toggle, show, save, saveAs, copy },
    connect: (socket: edits.Socket, value: Data) =>
      edit((file) => edits.connect(file, socket, value)),
    duplicate: () => nodes.length > 0 && create((file) => edits.pasteNodes(file, scope, copied())),
    paste: () =>
      keys(clipboard).length > 0 && create((file) => edits.pasteNodes(file, scope, clipboard)),
    selectAll: () =>
      select(
        state.boxes
          .filter((box) => box.kind === "node" && box.parent === parent)
          .map(({ id }) => id),
      ),
    exportSvg: () => downloadSvg(state.picture, state.shade, stem()),
  };
}
