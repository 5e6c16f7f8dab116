import {
  at,
  type Data,
  isMapping,
  type Mapping,
  mapValues,
  merged,
  type Path,
  same,
  withValue,
} from "../yaml/data";
import { type After, copyLines, type Keys, removeAt, renameAt, setAt } from "../yaml/splices";
import { parse, Refusal } from "../yaml/syntax";

/**
 * A model's text, on top of the templates that it inherits. Each change gives a new one.
 *
 * Only the file's own text is ever changed, so a change to what is inherited overrides it there.
 */
export class ModelFile {
  readonly data: Mapping;

  private constructor(
    readonly text: string,
    private readonly base: Mapping,
  ) {
    this.data = merged(base, mappingIn(text));
  }

  static of(text: string, parents: readonly string[] = []): ModelFile {
    return new ModelFile(text, parents.map(mappingIn).reduce(merged, {}));
  }

  /** Undefined for a null too. */
  get(path: Path): Data | undefined {
    return at(this.data, path) ?? undefined;
  }

  inherits(path: Path): boolean {
    return (at(this.base, path) ?? null) !== null;
  }

  set(path: Path, value: Data, after?: After): ModelFile {
    const index = path.findIndex((key) => typeof key === "number");
    if (index >= 0) {
      // Lists do not merge, so one is written whole.
      const list = path.slice(0, index);
      return this.set(list, withValue(this.get(list), path.slice(index), value));
    }
    if (same(at(this.data, path), value)) return this;
    return this.withText(setAt(this.text, path as Keys, hiding(at(this.base, path), value), after));
  }

  remove(path: Keys): ModelFile {
    return this.inherits(path) ? this.set(path, null) : this.withText(removeAt(this.text, path));
  }

  rename(path: Keys, name: string): ModelFile {
    const [parent, old] = [path.slice(0, -1), path.at(-1)];
    if (at(this.data, [...parent, name]) !== undefined) throw new Refusal(`${name} is taken.`);
    const renamed = this.inherits(path) ? undefined : renameAt(this.text, path, name);
    if (renamed !== undefined) return this.withText(renamed);
    return this.set([...parent, name], this.get(path) ?? null, old).remove(path);
  }

  /** Takes an entry's comments and style along, unless it is partly a template's. */
  move(from: Keys, to: Keys): ModelFile {
    const copied = this.set(to, this.get(from) ?? null);
    const text = this.inherits(from) ? copied.text : copyLines(copied.text, from, to);
    return this.withText(text).remove(from);
  }

  private withText(text: string): ModelFile {
    return new ModelFile(text, this.base);
  }
}

function mappingIn(text: string): Mapping {
  const data = parse(text).data ?? {};
  if (!isMapping(data)) throw new Refusal("The YAML is not a mapping.");
  return data;
}

/** `value`, with a null for each key that would otherwise show through from `base`. */
function hiding(base: Data | undefined, value: Data): Data {
  if (!isMapping(base) || !isMapping(value)) return value;
  return {
    ...mapValues(base, () => null),
    ...mapValues(value, (part, key) => hiding(at(base, [key]), part)),
  };
}
