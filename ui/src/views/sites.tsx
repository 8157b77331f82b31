/** Who is connected to a run on real sites. */

import { counted, number } from "../format";
import { Badge, Card, Dot, usePage } from "../parts";
import type { RunSelection } from "../selection";

export function Sites({ selection }: { selection: RunSelection }) {
  const { sites, status } = selection.run;
  const [shown, pager] = usePage(sites ?? [], 12);
  if (!sites) return null;
  const isRunning = status === "running";
  const count = number(sites.filter((each) => (isRunning ? each.connected : each.has_model)).length);
  const hint = `${count} of ${counted(sites.length, "site")} ${isRunning ? "connected now" : "received the final model"}.`;
  return (
    <Card title="Sites" hint={hint} tools={pager} isWide>
      <ul class="sites">
        {shown.map((site) => (
          <li key={site.name}>
            <Dot index={selection.clientIndex(site.name)} />
            {site.name} <Badge kind={site.connected ? "connected" : site.has_model ? "has_the_model" : "away"} />
            <p class="hint">
              {isRunning && site.since && `Since ${new Date(site.since).toLocaleString()}. `}
              {site.ignored > 0 && `Replies ignored: ${number(site.ignored)}.`}
            </p>
          </li>
        ))}
      </ul>
    </Card>
  );
}
