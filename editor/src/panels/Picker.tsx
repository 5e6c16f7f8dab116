import { type KeyboardEvent, useState } from "react";
import type { Choice } from "../model/catalogue";
import { useEditor } from "../state/editor";
import { shown, typed } from "../yaml/syntax";

/** The lower, the better it matches. Undefined if it does not. */
function rank(choice: Choice, words: string[]): number | undefined {
  const names = [choice.id, ...choice.aliases].join(" ").toLowerCase();
  const all = `${names} ${choice.doc} ${choice.formula}`.toLowerCase();
  if (!words.every((word) => all.includes(word))) return undefined;
  const isMine = choice.kind !== "op" || choice.own;
  if (!words.length) return isMine ? 0 : 1;
  if (`.${choice.id}`.toLowerCase().endsWith(`.${words.join("_")}`)) return 0;
  return words.every((word) => names.includes(word)) ? 1 : 2;
}

function scrollTo(option: HTMLElement | null): void {
  option?.scrollIntoView({ block: "nearest" });
}

export function Picker({ pick, onlyOps }: { pick: (choice: Choice) => void; onlyOps?: boolean }) {
  const { catalogue, setDialog } = useEditor();
  const [query, setQuery] = useState("");
  const [index, setIndex] = useState(0);
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const found = catalogue.choices
    .filter(({ kind }) => !(onlyOps && kind === "slot"))
    .flatMap((choice) => {
      const order = rank(choice, words);
      return order === undefined ? [] : [{ choice, order }];
    })
    .sort((a, b) => a.order - b.order)
    .map(({ choice }) => choice);
  const current = found[index];

  const choose = (choice: Choice) => {
    setDialog(undefined);
    pick(choice);
  };
  const onKeyDown = (event: KeyboardEvent) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) setIndex(Math.max(0, Math.min(found.length - 1, index + step)));
    else if (event.key === "Enter" && current) choose(current);
    else return;
    event.preventDefault();
  };

  return (
    <>
      <input
        type="search"
        aria-label="Search"
        placeholder="Search names, formulas and descriptions"
        spellCheck={false}
        value={query}
        onKeyDown={onKeyDown}
        onChange={(event) => {
          setQuery(event.target.value);
          setIndex(0);
        }}
      />
      <div className="columns">
        <div className="scroll" role="listbox" aria-label="Ops">
          {found.map((choice, place) => (
            <button
              key={`${choice.kind} ${choice.id}`}
              ref={choice === current ? scrollTo : null}
              type="button"
              role="option"
              tabIndex={-1}
              aria-selected={choice === current}
              onPointerMove={() => setIndex(place)}
              onClick={() => choose(choice)}
            >
              <code>{choice.id}</code>
              {(choice.kind !== "op" || choice.own) && (
                <span className="tag">{choice.own ? "yours" : choice.kind}</span>
              )}
            </button>
          ))}
        </div>
        <article className="scroll">
          {current ? <Description choice={current} /> : <p>Nothing matches.</p>}
        </article>
      </div>
    </>
  );
}

function Description({ choice }: { choice: Choice }) {
  const inputs = choice.inputs.map(({ name, required, many }) =>
    many ? `${name}…` : required ? name : `[${name}]`,
  );
  return (
    <>
      <h2>
        {choice.id}({inputs.join(", ")})
      </h2>
      {choice.formula && <pre className="formula">{choice.formula}</pre>}
      {choice.kind === "slot" && <p>{choice.summary}</p>}
      {choice.doc.split("\n\n").map((paragraph) => (
        <p key={paragraph}>{paragraph}</p>
      ))}
      <dl>
        {choice.config.map(({ name, type, required, default: usual }) => (
          <div key={name}>
            <dt>
              <code>{name}</code>
            </dt>
            <dd>
              {required
                ? `${type}, required`
                : usual === "null"
                  ? type
                  : `${type} = ${shown(typed(usual))}`}
            </dd>
          </div>
        ))}
      </dl>
    </>
  );
}
