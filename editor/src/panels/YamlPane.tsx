/** The file's text, to read and to type in. A clear text area lies over its coloured lines. */

import { useEffect, useMemo, useRef } from "react";
import { useEditor } from "../state/editor";
import { linesOf } from "../yaml/splices";
import { IconButton } from "./Icon";

const TOKENS = /((?<=^|\s)#.*|\$\w+|[\w.-]+(?=:(?:\s|$)))/;

function Line({ text }: { text: string }) {
  return text.split(TOKENS).map((part, index) => {
    const kind =
      index % 2 ? ({ "#": "comment", $: "setting" }[part.charAt(0)] ?? "key") : undefined;
    return (
      <span key={index} className={kind}>
        {part}
      </span>
    );
  });
}

export function YamlPane({ widen }: { widen: () => void }) {
  const { draft, session, file, selectedBoxes, selectedWire } = useEditor();
  const [box] = selectedWire ? [selectedWire.target] : selectedBoxes;
  const [first, last] = (box && file.text === draft.text && linesOf(file.text, box.path)) || [
    -1, -1,
  ];
  const lines = useRef<HTMLPreElement>(null);
  useEffect(() => {
    const isTyping = document.activeElement?.matches("textarea");
    if (!isTyping)
      lines.current?.children[first]?.scrollIntoView({ block: "center", inline: "start" });
  }, [first]);
  const coloured = useMemo(
    () =>
      draft.text.split("\n").map((text, number) => (
        <div key={number} className={number >= first && number <= last ? "chosen" : undefined}>
          <Line text={text} />
        </div>
      )),
    [draft.text, first, last],
  );
  return (
    <section className="yaml">
      <h3>
        YAML
        <IconButton icon="widen" label="Widen or narrow the YAML" onClick={widen} />
      </h3>
      <div className="scroll">
        <div className="sheet">
          <pre ref={lines} aria-hidden>
            {coloured}
          </pre>
          <textarea
            aria-label="YAML"
            wrap="off"
            spellCheck={false}
            readOnly={draft.document.readOnly}
            value={draft.text}
            onChange={(event) => session.type(event.target.value)}
          />
        </div>
      </div>
    </section>
  );
}
