/** The forms for all of the model that is not a node. */

import { settingNames, slotNames, slotOp, withFullSlot } from "../model/catalogue";
import { setConfig } from "../model/edits";
import type { ModelFile } from "../model/file";
import { checkFree, checkName, nodeNames } from "../model/scopes";
import { useEditor } from "../state/editor";
import { at, type Data, entries, keys } from "../yaml/data";
import { Refusal } from "../yaml/syntax";
import { ConfigFields, Faults, Field, Section } from "./fields";
import { IconButton } from "./Icon";
import { SlotOp, useReferences } from "./NodeForm";

const DTYPES = ["float32", "int64", "int32", "uint8", "bool"];

export function ModelForm() {
  const { draft, check, file } = useEditor();
  const template = file.get(["defaults", 0]);
  return (
    <>
      <header>
        {draft.document.readOnly ? (
          <p>This model has weights, so it is only shown. Click a node to look at it.</p>
        ) : (
          <p>Click a node or a wire to change it. Double-click a block to open it.</p>
        )}
        {typeof template === "string" && template !== "_self_" && (
          <p>It inherits {template}. Your changes go into this file, and override that.</p>
        )}
        {!!check.edits?.length && (
          <p>Its edits ({check.edits.join(", ")}) are costed, and not drawn.</p>
        )}
      </header>
      <Settings />
      <Slots />
      <Inputs />
      <Outputs />
      <References section="body_outputs" title="For a task's head" what="what a head may read" />
      <Ties />
      <Definitions />
    </>
  );
}

function useFaultsAt(place: string) {
  return useEditor().check.faults.filter((fault) =>
    `${fault.place}.`.startsWith(`model.${place}.`),
  );
}

/** A new top-level key, after the last of `among`. */
function withKey(file: ModelFile, name: string, value: Data, among: string[]): ModelFile {
  if (!/^[A-Za-z_]\w*$/.test(name))
    throw new Refusal("A setting's name has only letters, digits and _.");
  if (file.get([name]) !== undefined) throw new Refusal(`${name} is taken.`);
  return file.set([name], value, among.at(-1) ?? (file.get(["defaults"]) ? undefined : null));
}

function Settings() {
  const { file, actions } = useEditor();
  const slots = slotNames(file);
  const names = settingNames(file).filter((name) => !slots.includes(name));
  return (
    <Section
      title="Settings"
      about="Any value in the model can refer to a setting, as in 4 * $width."
      adds={["a setting", (name) => actions.edit((file) => withKey(file, name, null, names))]}
    >
      {names.map((name) => (
        <Setting key={name} name={name} />
      ))}
    </Section>
  );
}

function Setting({ name }: { name: string }) {
  const { file, check, actions } = useEditor();
  const faults = useFaultsAt(name);
  return (
    <>
      <Field
        label={name}
        value={at(file.data, [name])}
        result={check.settings?.[name]}
        placeholder={check.settings?.[name] ? "from the data" : "null"}
        isWrong={faults.length > 0}
        enter={(value) => actions.edit((file) => file.set([name], value))}
        remove={() => actions.edit((file) => file.remove([name]))}
      />
      <Faults faults={faults} />
    </>
  );
}

function Slots() {
  const { file, actions } = useEditor();
  const add = (name: string) =>
    actions.pick(
      `The op of the slot ${name}`,
      ({ id }) => actions.edit((file) => withKey(file, name, { op: id }, settingNames(file))),
      true,
    );
  return (
    <Section
      title="Slots"
      about="A slot holds an op that several nodes share, and that one override swaps."
      adds={["a slot", add]}
    >
      {slotNames(file)
        .filter((name) => file.get([name]))
        .map((name) => (
          <Slot key={name} name={name} />
        ))}
    </Section>
  );
}

function Slot({ name }: { name: string }) {
  const { file, catalogue, boxes, actions, locked } = useEditor();
  const given = new Map(entries(file.get([name, "config"])));
  const op = catalogue.find(boxes.find(({ slot }) => slot === name)?.op ?? slotOp(file, name));
  // Its nodes may give the keys that the op requires.
  const anyKeys = [...given.keys()].map((name) => ({
    name,
    type: "any",
    default: "null",
    about: "",
  }));
  const schema = (op?.config ?? anyKeys).map((key) => ({ ...key, required: false }));
  return (
    <div className="entry">
      <div className="row">
        <SlotOp slot={name} label={name} />
        {!locked && (
          <IconButton
            icon="cross"
            label={`Remove ${name}`}
            onClick={() => actions.edit((file) => file.remove([name]))}
          />
        )}
      </div>
      <div className="nested">
        <ConfigFields
          schema={schema.filter((key) => given.has(key.name))}
          given={given}
          enter={(key, value) =>
            actions.edit((file) => setConfig(withFullSlot(file, name), [name], key, value))
          }
        />
      </div>
      <Faults faults={useFaultsAt(name)} />
    </div>
  );
}

function Inputs() {
  const { file, actions } = useEditor();
  const add = (name: string) =>
    actions.edit((file) => {
      checkFree(file, [], name);
      return file.set(["inputs", name], { dtype: "float32", shape: ["batch"] });
    });
  return (
    <Section
      title="Inputs"
      about="An input is fed from the data's column of the same name."
      adds={["an input", add]}
    >
      {keys(file.get(["inputs"])).map((name) => (
        <InputFields key={name} name={name} />
      ))}
    </Section>
  );
}

export function InputFields({ name }: { name: string }) {
  const { file, actions } = useEditor();
  const field = (key: string) => {
    const path = ["inputs", name, key];
    const enter = (value: Data) =>
      actions.edit((file) => (value ? file.set(path, value) : file.remove(path)));
    return { value: file.get(path), enter };
  };
  return (
    <div className="entry">
      <Field
        label={name}
        {...field("shape")}
        remove={() => actions.edit((file) => file.remove(["inputs", name]))}
      />
      <div className="nested">
        <Field label="dtype" {...field("dtype")} placeholder="float32" suggestions={DTYPES} />
        <Field label="column" {...field("column")} placeholder={name} />
      </div>
      <Faults faults={useFaultsAt(`inputs.${name}`)} />
    </div>
  );
}

export function Outputs() {
  return <References section="outputs" title="Outputs" what="an output" />;
}

function References({ section, title, what }: { section: string; title: string; what: string }) {
  const { actions } = useEditor();
  const add = (name: string) =>
    actions.edit((file) => {
      checkName(name);
      return file.set(
        [section, name],
        file.get([section, name]) ?? nodeNames(file, []).at(-1) ?? "",
      );
    });
  return (
    <Section title={title} adds={[what, add]}>
      <Entries section={section} suggestions={useReferences("")} />
    </Section>
  );
}

function Ties() {
  const { actions } = useEditor();
  const add = (name: string) =>
    actions.edit((file) => file.set(["tie", name], file.get(["tie", name]) ?? ""));
  return (
    <Section
      title="Ties"
      about="A parameter, such as head.weight, that is to stand for another."
      adds={["a tie", add]}
    >
      <Entries section="tie" suggestions={[]} />
    </Section>
  );
}

function Entries({ section, suggestions }: { section: string; suggestions: string[] }) {
  const { file, actions } = useEditor();
  const change = (key: string, value: Data) =>
    actions.edit((file) => (value ? file.set([section, key], value) : file.remove([section, key])));
  return (
    <>
      {entries(file.get([section])).map(([key, value]) => (
        <Field
          key={key}
          label={key}
          value={value || null}
          suggestions={suggestions}
          enter={(value) => change(key, value)}
          remove={() => change(key, null)}
        />
      ))}
      <Faults faults={useFaultsAt(section)} />
    </>
  );
}

function Definitions() {
  const { catalogue, actions, locked } = useEditor();
  const definitions = catalogue.choices.filter(({ kind }) => kind === "definition");
  if (!definitions.length) return null;
  const remove = (id: string) => actions.edit((file) => file.remove(["definitions", id]));
  return (
    <Section title="Definitions">
      {definitions.map(({ id, summary }) => (
        <div key={id} className="row" title={summary}>
          <code>{id}</code>
          {!locked && <IconButton icon="cross" label={`Remove ${id}`} onClick={() => remove(id)} />}
        </div>
      ))}
    </Section>
  );
}
