import { slotOp, withFullSlot } from "../model/catalogue";
import { setConfig, setWhen } from "../model/edits";
import type { ModelFile } from "../model/file";
import { inputNames, outputOf, type Scope, withOutput } from "../model/scopes";
import { costLabel } from "../picture/labels";
import type { Box } from "../picture/outline";
import { useEditor } from "../state/editor";
import { type Data, entries, isMapping } from "../yaml/data";
import { ConfigFields, Faults, Field, Section, TextInput } from "./fields";

export function NodeForm({ box }: { box: Box }) {
  const { file, actions, locked } = useEditor();
  const outputs = Object.entries(box.facts?.outputs ?? {});
  return (
    <>
      <header>
        <NameInput box={box} />
        <code>{box.op}</code>
        {box.choice?.formula && <pre className="formula">{box.choice.formula}</pre>}
        <p>{box.choice?.summary}</p>
        {!locked && (
          <div className="buttons">
            <button type="button" title="R" onClick={actions.replace}>
              Replace
            </button>
            <SelectionButtons />
          </div>
        )}
        <Faults faults={box.faults} />
      </header>
      <Inlets box={box} />
      <Section title="Config">
        <Config box={box} />
        <Field
          label="when"
          about="If this is false, the node stands for its first input."
          value={file.get([...box.path, "when"])}
          result={box.facts && String(!box.facts.bypassed)}
          placeholder="true"
          enter={(value) => actions.edit((file) => setWhen(file, box, value))}
        />
      </Section>
      {box.inner && <DefinitionForm scope={box.inner} />}
      {outputs.length > 0 && (
        <Section title="Result">
          {outputs.map(([name, type]) => (
            <p key={name} className="fact">
              {name && `${name}: `}
              {type}
            </p>
          ))}
          <p className="fact">{costLabel(box)}</p>
        </Section>
      )}
      {box.scope[0] === "definitions" && (
        <p className="aside">
          It is part of the definition {box.scope[1]}, so a change holds wherever that is used.
        </p>
      )}
    </>
  );
}

export function NameInput({ box }: { box: Box }) {
  const { actions } = useEditor();
  const enter = (name: string) => actions.rename(box, name);
  return <TextInput label="Name" name="name" text={box.name} enter={enter} />;
}

export function SelectionButtons() {
  const { actions } = useEditor();
  return (
    <>
      <button type="button" title="Ctrl+D" onClick={actions.duplicate}>
        Duplicate
      </button>
      <button type="button" title="Ctrl+G" onClick={actions.group}>
        Group
      </button>
      <button type="button" title="Delete" onClick={actions.remove}>
        Delete
      </button>
    </>
  );
}

/** What can be read in the graph that has this id. */
export function useReferences(parent: string, except?: Box): string[] {
  const { boxes } = useEditor();
  const sources = boxes.filter((box) => box.parent === parent && box !== except);
  return sources.flatMap(({ name, outlets }) =>
    outlets.map((outlet) => (outlet ? `${name}.${outlet}` : name)),
  );
}

function Inlets({ box }: { box: Box }) {
  const { actions } = useEditor();
  const references = useReferences(box.parent, box);
  if (!box.inlets.length) return null;
  return (
    <Section title="Reads">
      {box.inlets.map(({ key, value, required, socket }) => (
        <Field
          key={key}
          label={key}
          value={value}
          placeholder={required ? "a node or a number" : "optional"}
          suggestions={references}
          isWrong={required && value === null}
          enter={(value) => actions.connect(socket, value)}
        />
      ))}
    </Section>
  );
}

/** A slot's config wins over its node's, so a key is changed in the slot unless only the node has it. */
function Config({ box: { path, slot, choice, facts } }: { box: Box }) {
  const { file, actions } = useEditor();
  const own = new Map(entries(file.get([...path, "config"])));
  const shared = new Map(slot ? entries(file.get([slot, "config"])) : []);
  const enter = (key: string, value: Data) => {
    const inSlot = slot && (shared.has(key) || !own.has(key));
    actions.edit((file) =>
      inSlot
        ? setConfig(withFullSlot(file, slot), [slot], key, value)
        : setConfig(file, path, key, value),
    );
  };
  return (
    <>
      {slot && <SlotOp slot={slot} label={`slot ${slot}`} />}
      {slot && <p className="aside">Every node of this slot has its op and its config.</p>}
      <ConfigFields
        schema={choice?.config ?? []}
        given={new Map([...own, ...shared])}
        results={facts?.values}
        enter={enter}
      />
    </>
  );
}

export function SlotOp({ slot, label }: { slot: string; label: string }) {
  const { file, actions, locked } = useEditor();
  const fill = (op: string) =>
    actions.edit((file) => withFullSlot(file, slot).set([slot, "op"], op, null));
  return (
    <div className="field">
      <span className="label" title={label}>
        {label}
      </span>
      <button
        type="button"
        className="choice"
        aria-label={`Swap the op of ${slot}`}
        title={slotOp(file, slot)}
        disabled={locked}
        onClick={() => actions.pick(`The op of the slot ${slot}`, ({ id }) => fill(id), true)}
      >
        {slotOp(file, slot) || "choose"}
      </button>
    </div>
  );
}

export function DefinitionForm({ scope }: { scope: Scope }) {
  const { file, actions } = useEditor();
  const path = [...scope, "config"];
  const config = file.get(path);
  const withSetting = (file: ModelFile, key: string, value: Data) =>
    file.get(path) ? file.set([...path, key], value) : file.set(path, { [key]: value }, null);
  const set = (key: string, value: Data) => actions.edit((file) => withSetting(file, key, value));
  return (
    <Section
      title={scope.length === 2 ? `Definition ${scope[1]}` : "Body"}
      about="A setting of the definition's own, which each use of it can set."
      adds={["a setting of its own", (name) => set(name, null)]}
    >
      <Field
        label="inputs"
        value={inputNames(file, scope)}
        enter={(value) =>
          actions.edit((file) => file.set([...scope, "inputs"], [value ?? []].flat(), null))
        }
      />
      <Field
        label="output"
        value={outputOf(file, scope)}
        enter={(value) =>
          actions.edit((file) =>
            value ? withOutput(file, scope, value) : file.remove([...scope, "output"]),
          )
        }
      />
      {Object.entries(isMapping(config) ? config : {}).map(([key, value]) => (
        <Field
          key={key}
          label={`$${key}`}
          value={value}
          placeholder="no default"
          enter={(value) => set(key, value)}
          remove={() => actions.edit((file) => setConfig(file, scope, key, null))}
        />
      ))}
    </Section>
  );
}
