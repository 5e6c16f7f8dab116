import { useEffect, useEffectEvent } from "react";
import type { Editor } from "./editor";

/** By the names that `chordOf` gives. Ctrl stands for ⌘ too. */
function shortcuts({ actions, session, select }: Editor): Record<string, () => unknown> {
  return {
    "ctrl+s": actions.save,
    "ctrl+shift+s": actions.saveAs,
    "ctrl+z": session.undo,
    "ctrl+shift+z": session.redo,
    "ctrl+y": session.redo,
    "ctrl+a": actions.selectAll,
    "ctrl+c": actions.copy,
    "ctrl+x": () => [actions.copy(), actions.remove()],
    "ctrl+v": actions.paste,
    "ctrl+d": actions.duplicate,
    "ctrl+g": actions.group,
    a: actions.add,
    r: actions.replace,
    f2: () => document.querySelector<HTMLInputElement>("input[name=name]")?.select(),
    delete: actions.remove,
    backspace: actions.remove,
    escape: () => select([]),
  };
}

function chordOf({ ctrlKey, metaKey, shiftKey, altKey, key }: KeyboardEvent): string {
  const held = [(ctrlKey || metaKey) && "ctrl", shiftKey && "shift", altKey && "alt"];
  return [...held, key?.toLowerCase()].filter(Boolean).join("+");
}

export function useKeys(editor: Editor): void {
  const onKeyDown = useEffectEvent((event: KeyboardEvent) => {
    const [chord, target] = [chordOf(event), event.target as HTMLElement];
    const action = shortcuts(editor)[chord];
    const saves = /^ctrl.*\+s$/.test(chord);
    const undoesYaml = /^ctrl.*\+[yz]$/.test(chord) && target.matches("textarea");
    const isTyping = target.matches("input, textarea, select") && !saves && !undoesYaml;
    const copiesText = chord === "ctrl+c" && !getSelection()?.isCollapsed;
    if (!action || editor.dialog || isTyping || copiesText) return;
    event.preventDefault();
    if (saves && target.matches("input")) target.blur(); // Which enters what was typed.
    action();
  });
  const onLeave = useEffectEvent((event: Event) => {
    if (editor.isDirty) event.preventDefault();
  });
  useEffect(() => {
    const listening = new AbortController();
    addEventListener("keydown", (event) => onKeyDown(event), listening);
    addEventListener("beforeunload", (event) => onLeave(event), listening);
    return () => listening.abort();
  }, []);
}
