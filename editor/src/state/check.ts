import { useEffect, useRef, useState } from "react";
import { type Check, type Conditions, server } from "../api";

export interface Checked {
  check: Check;
  /** What it is the check of. */
  question: string;
}

/** The name is part of it, since the commands have it. */
function questionOf(text: string, conditions: Conditions, name: string): string {
  return JSON.stringify([text, conditions, name]);
}

export async function ask(text: string, conditions: Conditions, name: string): Promise<Checked> {
  const check = await server.check(text, conditions).catch(({ message }: Error) => ({
    faults: [{ nodes: [], place: "", message, hint: "" }],
    plan: "",
  }));
  return { check, question: questionOf(text, conditions, name) };
}

/** The latest check, and whether a newer one is on its way. The server is asked one at a time. */
export function useCheck(
  first: Checked,
  text: string,
  conditions: Conditions,
  name: string,
): [Check, boolean] {
  const [latest, setLatest] = useState(first);
  const isAsking = useRef(false);
  useEffect(() => {
    if (isAsking.current || latest.question === questionOf(text, conditions, name)) return;
    isAsking.current = true;
    ask(text, conditions, name).then(({ check, question }) => {
      isAsking.current = false;
      // A text that does not compose leaves the templates as they were.
      setLatest({ check: { parents: latest.check.parents ?? [], ...check }, question });
    });
  }, [latest, text, conditions, name]);
  return [latest.check, latest.question !== questionOf(text, conditions, name)];
}
