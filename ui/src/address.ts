/** The selection lives in the address, so that a link or a reload keeps it. */

import { useLayoutEffect, useState } from "preact/hooks";

export type Changes = Record<string, string | string[] | number | undefined>;

const read = () => new URLSearchParams(location.hash.slice(1));

function changed(start: URLSearchParams, changes: Changes): string {
  for (const [key, value] of Object.entries(changes)) {
    start.delete(key);
    for (const each of [value ?? []].flat()) start.append(key, String(each));
  }
  return `#${start}`;
}

/** Return the address of another page. */
export const link = (target: Changes) => changed(new URLSearchParams(), target);

/** Return this page's address with some changes. */
export const within = (changes: Changes) => changed(read(), changes);

/** Change the selection, without adding a step for the Back button. */
export function select(changes: Changes): void {
  location.replace(within(changes));
}

export function useAddress(): URLSearchParams {
  const [address, setAddress] = useState(read);
  useLayoutEffect(() => {
    const follow = () => setAddress(read());
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return address;
}
