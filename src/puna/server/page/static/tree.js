// A conversation's messages as a tree. Editing or regenerating adds a sibling, so that nothing is replaced.

export class Tree {
  #byId = new Map();
  #children = new Map();

  /** A first message has the parent null. */
  constructor(messages) {
    this.messages = messages.toSorted((a, b) => a.created - b.created);
    for (const message of this.messages) {
      this.#byId.set(message.id, message);
      if (!this.#children.has(message.parent)) this.#children.set(message.parent, []);
      this.#children.get(message.parent).push(message);
    }
  }

  get(id) {
    return this.#byId.get(id);
  }

  childrenOf(id) {
    return this.#children.get(id) ?? [];
  }

  /** The messages from the first to this one. */
  pathTo(id) {
    const path = [];
    for (let message = this.get(id); message; message = this.get(message.parent)) path.push(message);
    return path.reverse();
  }

  descendantsOf(id) {
    const found = [...this.childrenOf(id)];
    for (const message of found) found.push(...this.childrenOf(message.id));
    return found;
  }

  /** The id of the end of the branch that was last written below a message. */
  newestLeaf(id) {
    const leaves = this.descendantsOf(id).filter((message) => !this.childrenOf(message.id).length);
    return leaves.toSorted((a, b) => b.created - a.created)[0]?.id ?? id;
  }
}
