// What the reader has chosen lives in the page's address, so that a link shows a colleague the same.

export const asked = () => new URLSearchParams(location.search);

/** Sets these keys, each to a text or a list of them. An empty one is removed. */
export function remember(changes) {
  const address = new URL(location);
  for (const [key, value] of Object.entries(changes)) {
    address.searchParams.delete(key);
    for (const text of [value ?? []].flat()) if (text !== "") address.searchParams.append(key, text);
  }
  if (address.href !== location.href) history.replaceState(null, "", address);
}
