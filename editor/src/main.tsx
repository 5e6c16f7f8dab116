import { ReactFlowProvider } from "@xyflow/react";
import { useState } from "react";
import { createRoot } from "react-dom/client";
import { server } from "./api";
import { Dialogs } from "./panels/dialogs";
import { Inspector } from "./panels/Inspector";
import { Problems, StatusBar } from "./panels/StatusBar";
import { Toolbar } from "./panels/Toolbar";
import { Totals } from "./panels/Totals";
import { YamlPane } from "./panels/YamlPane";
import { Canvas } from "./picture/Canvas";
import { ask } from "./state/check";
import { EditorContext, type Start, useEditorState, withActions } from "./state/editor";
import { useKeys } from "./state/keys";
import { Session } from "./state/session";

function App({ start }: { start: Start }) {
  const editor = withActions(useEditorState(start));
  const [isWide, setWide] = useState(false);
  useKeys(editor);
  return (
    <EditorContext value={editor}>
      <title>{`${editor.isDirty ? "• " : ""}${editor.draft.document.name} – Plait`}</title>
      <Toolbar />
      <Inspector />
      <main>
        <div className="canvas">
          <ReactFlowProvider>
            <Canvas />
          </ReactFlowProvider>
        </div>
        <Problems />
        {editor.notice && (
          <p key={editor.notice.count} className="notice" role="alert">
            {editor.notice.text}
          </p>
        )}
      </main>
      <aside className={isWide ? "side wide" : "side"}>
        <Totals />
        <YamlPane widen={() => setWide(!isWide)} />
      </aside>
      <StatusBar />
      <Dialogs />
    </EditorContext>
  );
}

async function load(): Promise<Start> {
  const [session, ops] = await Promise.all([Session.open(), server.ops()]);
  const { text, document } = session.current();
  return { session, ops, checked: await ask(text, {}, document.name) };
}

const root = createRoot(document.getElementById("app") as HTMLElement);
load().then(
  (start) => root.render(<App start={start} />),
  (error: Error) => root.render(<p className="problem">{error.message}</p>),
);
