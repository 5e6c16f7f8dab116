/** The parts that forms are made of. Every value is typed as YAML, so each may be an expression. */

import { type ReactNode, useId, useState } from "react";
import type { ConfigKey, Fault } from "../api";
import { settingNames } from "../model/catalogue";
import { useEditor } from "../state/editor";
import type { Data } from "../yaml/data";
import { shown, typed } from "../yaml/syntax";
import { IconButton } from "./Icon";

interface TextProps {
  label: string;
  text: string;
  enter: (text: string) => void;
  placeholder?: string;
  suggestions?: readonly string[];
  name?: string;
}

/** Enter or leaving it enters the text, and Escape takes it back. */
export function TextInput({ label, text, enter, suggestions = [], ...input }: TextProps) {
  const { locked } = useEditor();
  const [typing, setTyping] = useState<string>();
  const list = useId();
  const finish = () => {
    setTyping(undefined);
    if (typing !== undefined && typing.trim() !== text) enter(typing.trim());
  };
  return (
    <>
      <input
        {...input}
        aria-label={label}
        value={typing ?? text}
        title={text}
        list={suggestions.length ? list : undefined}
        readOnly={locked}
        spellCheck={false}
        autoComplete="off"
        onChange={(event) => setTyping(event.target.value)}
        onBlur={finish}
        onKeyDown={({ key, currentTarget }) => {
          if (key === "Enter") currentTarget.blur();
          if (key === "Escape") setTyping(undefined);
        }}
      />
      <datalist id={list}>
        {suggestions.map((value) => (
          <option key={value} value={value} />
        ))}
      </datalist>
    </>
  );
}

interface FieldProps {
  label: string;
  value: Data | undefined;
  /** An empty field gives null. */
  enter: (value: Data) => void;
  /** What an expression comes to. */
  result?: string | undefined;
  about?: string;
  placeholder?: string;
  suggestions?: readonly string[];
  isWrong?: boolean;
  remove?: () => void;
}

export function Field({
  label,
  value,
  enter,
  result,
  about,
  isWrong,
  remove,
  ...input
}: FieldProps) {
  const { locked } = useEditor();
  const text = shown(value);
  return (
    <div className={isWrong ? "field wrong" : "field"}>
      <span className="label" title={about ?? label}>
        {label}
      </span>
      <span className="value">
        <TextInput label={label} text={text} enter={(text) => enter(typed(text))} {...input} />
        {text.includes("$") && result && <output title={result}>{result}</output>}
      </span>
      {remove && !locked && <IconButton icon="cross" label={`Remove ${label}`} onClick={remove} />}
    </div>
  );
}

interface ConfigProps {
  schema: readonly ConfigKey[];
  /** Keys that are not in the schema are shown too, to be cleared. */
  given: ReadonlyMap<string, Data>;
  results?: Record<string, string> | undefined;
  enter: (key: string, value: Data) => void;
}

export function ConfigFields({ schema, given, results, enter }: ConfigProps) {
  const { file, catalogue } = useEditor();
  const settings = settingNames(file).map((name) => `$${name}`);
  const graphs = catalogue.choices.filter(({ kind }) => kind === "definition").map(({ id }) => id);
  const strays = [...given.keys()].filter((key) => !schema.some(({ name }) => name === key));
  const common = (key: string) => ({
    label: key,
    value: given.get(key),
    enter: (value: Data) => enter(key, value),
  });
  return (
    <>
      {schema.map(({ name, type, required, about, default: usual }) => (
        <Field
          key={name}
          {...common(name)}
          result={results?.[name]}
          about={`${name}: ${type}. ${about}`}
          placeholder={
            required || usual === "null" ? type.replace(" or null", "") : shown(typed(usual))
          }
          suggestions={type.startsWith("graph") ? graphs : [...choicesOf(type), ...settings]}
          isWrong={required && !given.has(name)}
        />
      ))}
      {strays.map((key) => (
        <Field key={key} {...common(key)} isWrong remove={() => enter(key, null)} />
      ))}
    </>
  );
}

/** The values that a type such as `none or tanh` spells out. */
function choicesOf(type: string): string[] {
  const isValue = (word: string) =>
    /^\w+$/.test(word) && !/^(int|float|str|any|null|mapping)$/.test(word);
  return type
    .split(" or ")
    .flatMap((word) => (word === "bool" ? ["true", "false"] : isValue(word) ? [word] : []));
}

interface SectionProps {
  title: string;
  about?: string;
  /** What its button adds, and how, given a name. */
  adds?: [string, (name: string) => void];
  children?: ReactNode;
}

export function Section({ title, about, adds, children }: SectionProps) {
  const { locked, setDialog } = useEditor();
  const ask = ([what, accept]: [string, (name: string) => void]) =>
    setDialog({
      kind: "name",
      title: `Add ${what}`,
      about: about ?? "",
      verb: "Add",
      initial: "",
      accept,
    });
  return (
    <section aria-label={title}>
      <h3 title={about}>
        {title}
        {adds && !locked && (
          <IconButton icon="plus" label={`Add ${adds[0]}`} onClick={() => ask(adds)} />
        )}
      </h3>
      {children}
    </section>
  );
}

export function Faults({ faults }: { faults: readonly Fault[] }) {
  return faults.map(({ place, message, hint }) => (
    <p key={place + message} className="problem" role="alert">
      {message}
      {hint && <small>{hint}</small>}
    </p>
  ));
}
