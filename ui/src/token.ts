/**
 * The dashboard's token. It is kept in localStorage, which belongs to one port, and not in a cookie, which the
 * browser would also send to other accounts' servers on this host.
 */

const KEY = "token";

/** Store the token that the address holds, and take it out of the address bar. */
export function storeToken(): void {
  const token = new URLSearchParams(location.search).get(KEY);
  if (token === null) return;
  localStorage.setItem(KEY, token);
  history.replaceState(null, "", location.pathname + location.hash);
}

/** The storage is read for each request, so that an open tab picks up the token of a restarted server. */
export function tokenHeader(): Record<string, string> {
  return { "Fedloom-Token": encodeURIComponent(localStorage.getItem(KEY) ?? "") };
}
