// Short names for models. Full ones often differ only at their ends, which a narrow screen would cut off.

const segmentsOf = (name) => name.replace(/:latest$/, "").split(/[\\/]/);

export const shortName = (name) => segmentsOf(name).at(-1).replace(/\.gguf$|-GGUF(?=:|$)/i, "");

/** The short name, with as many of the owners or folders before it as it takes to differ from the others. */
export function distinctName(name, names) {
  const rivals = names.filter((other) => other !== name && shortName(other) === shortName(name));
  if (!rivals.length) return shortName(name);
  const ending = (full, count) => segmentsOf(full).slice(-count).join("/");
  for (let count = 1; count < segmentsOf(name).length; count++) {
    if (rivals.every((rival) => ending(rival, count) !== ending(name, count))) return ending(name, count);
  }
  return name;
}
