import { type ReactNode, useState } from "react";
import { type Dialog, useEditor } from "../state/editor";
import { Picker } from "./Picker";

export function Dialogs() {
  const { dialog } = useEditor();
  if (!dialog) return null;
  const title = dialog.kind === "conflict" ? "The file has changed on disk" : dialog.title;
  return (
    <Modal key={title} title={title} kind={dialog.kind}>
      {dialog.kind === "picker" && <Picker {...dialog} />}
      {dialog.kind === "name" && <NameForm dialog={dialog} />}
      {dialog.kind === "conflict" && <Conflict />}
    </Modal>
  );
}

function showModal(dialog: HTMLDialogElement | null): void {
  if (dialog && !dialog.open) dialog.showModal();
}

function Modal({ title, kind, children }: { title: string; kind: string; children: ReactNode }) {
  const { setDialog } = useEditor();
  return (
    <dialog
      ref={showModal}
      className={kind}
      aria-label={title}
      closedby="any"
      onClose={() => setDialog(undefined)}
    >
      <h2>{title}</h2>
      {children}
    </dialog>
  );
}

function NameForm({ dialog }: { dialog: Dialog & { kind: "name" } }) {
  const { setDialog } = useEditor();
  const [name, setName] = useState(dialog.initial);
  const [refusal, setRefusal] = useState("");
  const submit = async () => {
    try {
      await dialog.accept(name.trim());
      setDialog((current) => (current === dialog ? undefined : current)); // It may have opened the next.
    } catch (error) {
      setRefusal((error as Error).message);
    }
  };
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault();
        submit();
      }}
    >
      <p>{dialog.about}</p>
      <input
        aria-label="Name"
        required
        spellCheck={false}
        value={name}
        onFocus={(event) => event.target.select()}
        onChange={(event) => setName(event.target.value)}
      />
      {refusal && (
        <p className="problem" role="alert">
          {refusal}
        </p>
      )}
      <div className="buttons">
        <button type="button" onClick={() => setDialog(undefined)}>
          Cancel
        </button>
        <button type="submit" className="primary">
          {dialog.verb}
        </button>
      </div>
    </form>
  );
}

function Conflict() {
  const { session, actions, setDialog, notify } = useEditor();
  const load = () => {
    setDialog(undefined);
    session.load().catch((error: Error) => notify(error.message));
  };
  return (
    <>
      <p>
        It was not overwritten. If you load it, Undo brings your version back, and you can save that
        over it.
      </p>
      <div className="buttons">
        <button type="button" onClick={() => setDialog(undefined)}>
          Cancel
        </button>
        <button type="button" onClick={load}>
          Load the file
        </button>
        <button type="button" className="primary" onClick={actions.saveAs}>
          Save mine as a copy
        </button>
      </div>
    </>
  );
}
