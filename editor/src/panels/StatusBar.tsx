import { useState } from "react";
import type { Fault } from "../api";
import { useEditor } from "../state/editor";
import { Icon, IconButton } from "./Icon";

export function StatusBar() {
  const { check, isChecking, isDirty, draft } = useEditor();
  const count = check.faults.length;
  const isSaved = !isDirty && draft.document.exists;
  const note = !isSaved ? "Save it to get the command that trains it." : check.run?.note;
  return (
    <footer>
      <span className={count ? "status faulty" : "status"} role="status" aria-busy={isChecking}>
        <Icon icon={count ? "cross" : "tick"} />
        {count ? `${count} mistake${count > 1 ? "s" : ""}` : "No mistakes"}
      </span>
      {draft.document.readOnly && <Command label="Plan command" line={check.plan} />}
      {!draft.document.readOnly && note && (
        <span className="note" title={note}>
          {note}
        </span>
      )}
      {isSaved && !isChecking && check.run?.line && (
        <>
          <span className="caption">{count ? "Once mended, train it with" : "Train it with"}</span>
          <Command label="Train command" line={check.run.line} />
        </>
      )}
    </footer>
  );
}

export function Command({ label, line }: { label: string; line: string }) {
  const [copied, setCopied] = useState<string>();
  const copy = () => navigator.clipboard.writeText(line).then(() => setCopied(line));
  return (
    <span className="command">
      <output aria-label={label}>{line}</output>
      <IconButton
        icon={copied === line ? "tick" : "copy"}
        label="Copy the command"
        onClick={copy}
      />
    </span>
  );
}

/** Every mistake. A click leads to its node, or to the model's form. */
export function Problems() {
  const { check, actions, select, boxes } = useEditor();
  const show = (fault: Fault) => {
    const id = fault.nodes[0] ?? boxes.find(({ faults }) => faults.includes(fault))?.id;
    if (id) actions.show(id);
    else select([]);
  };
  if (!check.faults.length) return null;
  return (
    <section className="problems scroll" aria-label="Mistakes">
      {check.faults.map((fault) => (
        <button key={fault.place + fault.message} type="button" onClick={() => show(fault)}>
          <code>{fault.place.replace(/^model\./, "")}</code> {fault.message}{" "}
          <small>{fault.hint}</small>
        </button>
      ))}
    </section>
  );
}
