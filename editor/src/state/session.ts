import { type Document, server } from "../api";

const MOST_UNDOS = 200;
const TYPING_PAUSE_MS = 1000;

export interface Draft {
  /** As it was last opened or saved. */
  document: Document;
  text: string;
  past: string[];
  future: string[];
}

/** The text that is being edited, and its history. The tab keeps both, so a reload loses nothing. */
export class Session {
  private readonly listeners = new Set<() => void>();
  private lastTyped = Number.NEGATIVE_INFINITY;

  private constructor(private draft: Draft) {}

  static async open(): Promise<Session> {
    const document = await server.document();
    const kept: Draft | null = JSON.parse(sessionStorage.getItem(location.pathname) ?? "null");
    // Unsaved work stays with the revision that it was made from, so that saving it is checked.
    if (kept && kept.text !== kept.document.text) return new Session(kept);
    const history = kept?.text === document.text ? kept : { past: [], future: [] };
    return new Session({ ...history, document, text: document.text });
  }

  readonly current = (): Draft => this.draft;

  readonly subscribe = (listener: () => void): (() => void) => {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  };

  write(text: string): void {
    const { text: before, past } = this.draft;
    if (text !== before)
      this.update({ text, past: [...past, before].slice(-MOST_UNDOS), future: [] });
  }

  /** Keystrokes in a row are undone together. */
  type(text: string): void {
    if (performance.now() - this.lastTyped < TYPING_PAUSE_MS) this.update({ text });
    else this.write(text);
    this.lastTyped = performance.now();
  }

  readonly undo = (): void => {
    const { text, past, future } = this.draft;
    const before = past.at(-1);
    if (before !== undefined)
      this.update({ text: before, past: past.slice(0, -1), future: [text, ...future] });
  };

  readonly redo = (): void => {
    const { text, past } = this.draft;
    const [next, ...future] = this.draft.future;
    if (next !== undefined) this.update({ text: next, past: [...past, text], future });
  };

  async save(name?: string): Promise<void> {
    const { text, document } = this.draft;
    this.update({ document: await server.save(text, document.revision, name) });
  }

  /** Takes the file as it is on disk. Undo brings back what was here. */
  async load(): Promise<void> {
    const document = await server.document();
    this.update({ document });
    this.write(document.text);
  }

  private update(changes: Partial<Draft>): void {
    this.draft = { ...this.draft, ...changes };
    this.lastTyped = Number.NEGATIVE_INFINITY;
    try {
      sessionStorage.setItem(location.pathname, JSON.stringify(this.draft));
    } catch {
      // A long history may not fit.
      sessionStorage.setItem(
        location.pathname,
        JSON.stringify({ ...this.draft, past: [], future: [] }),
      );
    }
    for (const listener of this.listeners) listener();
  }
}
