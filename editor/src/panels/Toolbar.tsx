import type { Cost } from "../api";
import { useEditor } from "../state/editor";
import { Icon, IconButton } from "./Icon";

const SHADES: Record<Cost, string> = { parameters: "parameters", flops: "FLOPs", memory: "memory" };

/** It starts as the system's. */
function switchTheme(): void {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

export function Toolbar() {
  const { draft, session, actions, locked, isDirty, selectedWire, setShade } = useEditor();
  const { name, path, readOnly, exists } = draft.document;
  const kind = readOnly ? "read-only" : !path ? "template" : exists ? "" : "new";
  return (
    <header className="toolbar">
      <h1>
        <Icon icon="plait" />
        Plait
      </h1>
      <span className="file">
        <code>{path ?? name}</code>
        {kind && <span className="tag">{kind}</span>}
        {isDirty && <span className="tag unsaved">unsaved</span>}
      </span>
      {!readOnly && (
        <>
          <IconButton
            icon="undo"
            label="Undo"
            disabled={!draft.past.length}
            onClick={session.undo}
          />
          <IconButton
            icon="redo"
            label="Redo"
            disabled={!draft.future.length}
            onClick={session.redo}
          />
          <button type="button" title="A" disabled={locked} onClick={actions.add}>
            <Icon icon="plus" />
            {selectedWire ? "Insert op" : "Add op"}
          </button>
        </>
      )}
      <select
        aria-label="Colour"
        onChange={({ target }) => setShade((target.value || undefined) as Cost | undefined)}
      >
        <option value="">Colour by kind</option>
        {Object.entries(SHADES).map(([cost, label]) => (
          <option key={cost} value={cost}>
            Colour by {label}
          </option>
        ))}
      </select>
      <IconButton icon="theme" label="Light or dark" onClick={switchTheme} />
      <button type="button" onClick={actions.exportSvg}>
        Export SVG
      </button>
      {path && (
        <button type="button" title="Ctrl+Shift+S" onClick={actions.saveAs}>
          Save a copy
        </button>
      )}
      {!readOnly && (
        <button type="button" className="primary" title="Ctrl+S" onClick={actions.save}>
          Save
        </button>
      )}
    </header>
  );
}
