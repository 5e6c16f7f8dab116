/** The form for whatever is selected, or else for the model. */

import type { Box, Wire } from "../picture/outline";
import { useEditor } from "../state/editor";
import { Faults, Section } from "./fields";
import { InputFields, ModelForm, Outputs } from "./ModelForm";
import { DefinitionForm, NameInput, NodeForm, SelectionButtons } from "./NodeForm";

export function Inspector() {
  const { selectedBoxes, selectedWire, select } = useEditor();
  const [box] = selectedBoxes;
  const id = selectedWire?.target.id ?? box?.id;
  return (
    <aside className="inspector" aria-label="Inspector">
      <nav>
        <button type="button" className="link" disabled={!id} onClick={() => select([])}>
          Model
        </button>
        {id && selectedBoxes.length < 2 && (
          <span title={id}>{id.replace(":", "").replaceAll(".", " › ")}</span>
        )}
      </nav>
      <div key={id} className="scroll">
        {selectedWire && <WireForm wire={selectedWire} />}
        {selectedBoxes.length > 1 && <ManyForm boxes={selectedBoxes} />}
        {selectedBoxes.length === 1 && box && <BoxForm box={box} />}
        {!id && <ModelForm />}
      </div>
    </aside>
  );
}

function BoxForm({ box }: { box: Box }) {
  if (box.kind === "node") return <NodeForm box={box} />;
  const inDefinition = box.scope.length > 0;
  if (box.kind === "outputs")
    return inDefinition ? <DefinitionForm scope={box.scope} /> : <Outputs />;
  return (
    <>
      <header>
        <NameInput box={box} />
        <code>{box.facts?.outputs[""]}</code>
        {inDefinition && <Faults faults={box.faults} />}
      </header>
      {inDefinition ? (
        <DefinitionForm scope={box.scope} />
      ) : (
        <Section title="Input">
          <InputFields name={box.name} />
        </Section>
      )}
    </>
  );
}

function WireForm({ wire: { reference, inlet } }: { wire: Wire }) {
  const { actions, locked } = useEditor();
  return (
    <header>
      <h2>
        {reference} → {inlet.key}
      </h2>
      <code>{inlet.type}</code>
      {!locked && (
        <div className="buttons">
          <button type="button" title="A" onClick={actions.add}>
            Insert an op
          </button>
          <button type="button" title="Delete" onClick={actions.remove}>
            Disconnect
          </button>
        </div>
      )}
    </header>
  );
}

function ManyForm({ boxes }: { boxes: Box[] }) {
  const { locked } = useEditor();
  const nodes = boxes.filter(({ kind, parent }) => kind === "node" && parent === boxes[0]?.parent);
  return (
    <header>
      <h2>Selection</h2>
      <p>{nodes.map(({ name }) => name).join(", ")}</p>
      <div className="buttons">{!locked && <SelectionButtons />}</div>
    </header>
  );
}
