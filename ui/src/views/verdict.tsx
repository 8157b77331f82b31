/** The first screen's three answers. */

import { bytes, counted, figure, number, sum } from "../format";
import { Badge, Card, Dot, Sentences } from "../parts";
import { concern, isHarmful, type Scene } from "../scene";
import type { Client } from "../types";

const MOST_NAMED = 3;

function Headline({ value, about }: { value: string; about: string }) {
  return (
    <p class="headline">
      <strong>{value}</strong> {about}
    </p>
  );
}

function Quality({ scene: { run } }: { scene: Scene }) {
  const [tested, validated] = [run.test_scores[0], run.val_scores[0]];
  const best = run.rounds[run.best_round ?? -1]?.val;
  const bounds = tested && run.test?.intervals[tested]?.map((end) => figure(tested, end)).join(" to ");
  return (
    <Card title="How good is the model?">
      {tested ? (
        <Headline value={figure(tested, run.test?.[tested])} about={`test ${run.titles[tested]}`} />
      ) : (
        validated &&
        best && <Headline value={figure(validated, best[validated])} about={`validation ${run.titles[validated]}`} />
      )}
      <Sentences said={run.words.quality} />
      {bounds && run.test && <p class="hint">{`95% interval: ${bounds}, from ${counted(run.test.rows, "row")}.`}</p>}
    </Card>
  );
}

function Cost({ scene: { run } }: { scene: Scene }) {
  const score = run.test_scores[0] ?? "";
  const [own, pooled] = [run.test?.[score], run.baselines?.pooled?.[score]];
  const gap = typeof own === "number" && typeof pooled === "number" ? own - pooled : undefined;
  const points = Math.abs(gap ?? 0) * (score === "perplexity" ? 1 : 100);
  const simulated = run.settings.baselines
    ? "The gap to pooled training comes when the run ends."
    : "The gap to pooled training was not measured. To learn it, fork from the pretrained model with baselines.";
  const unmeasured = run.sites
    ? "Real sites cannot pool. Each one's own report says what it gained by joining."
    : simulated;
  if (run.site) {
    return (
      <Card title="What did joining gain?">
        <Sentences said={[...run.words.cost, ...run.words.privacy]} />
      </Card>
    );
  }
  return (
    <Card title="What did federation cost?">
      {gap === undefined ? (
        <Headline
          value={bytes(sum(run.rounds.map((each) => each.bytes_up + each.bytes_down)) + (run.final_bytes_down ?? 0))}
          about="moved"
        />
      ) : (
        <Headline
          value={points.toFixed(1)}
          about={`points ${gap > 0 ? "above" : "below"} pooled ${run.titles[score]}`}
        />
      )}
      <Sentences said={[...(gap === undefined ? [unmeasured] : []), ...run.words.cost, ...run.words.privacy]} />
    </Card>
  );
}

function Flagged({ client, scene }: { client: Client; scene: Scene }) {
  const place = scene.placeOf(client.name);
  const flag = client.flags.find((each) => each.kind === "harmful") ?? client.flags[0];
  return (
    <p>
      <button
        type="button"
        class="name"
        aria-pressed={place === scene.chosen}
        onClick={() => scene.chooseClient(place)}
      >
        <Dot place={place} />
        {client.name}
      </button>{" "}
      {flag && <Badge kind={flag.kind} />} {flag?.reason}.
    </p>
  );
}

function Concerns({ scene }: { scene: Scene }) {
  const { run } = scene;
  const flagged = run.clients.filter(concern);
  flagged.sort((a, b) => concern(b) - concern(a) || (b.label_distance ?? 0) - (a.label_distance ?? 0));
  const harmful = flagged.filter(isHarmful).length;
  const none = run.withheld.updates ?? (run.rounds.length > 1 ? "No client stands out." : "No client has trained yet.");
  return (
    <Card title="Which clients need a look?">
      {(flagged.length > 0 || !run.withheld.updates) && (
        <Headline
          value={`${number(flagged.length)} of ${number(run.clients.length)}`}
          about={flagged.length ? `flagged, ${number(harmful)} as harmful` : "flagged"}
        />
      )}
      {flagged.slice(0, MOST_NAMED).map((client) => (
        <Flagged key={client.name} {...{ client, scene }} />
      ))}
      {flagged.length > MOST_NAMED && <p class="hint">The table below has the other {flagged.length - MOST_NAMED}.</p>}
      <Sentences said={[...(flagged.length ? [] : [none]), ...run.words.absences]} />
    </Card>
  );
}

export function Verdict({ scene }: { scene: Scene }) {
  return (
    <div class="wide thirds">
      <Quality scene={scene} />
      <Cost scene={scene} />
      <Concerns scene={scene} />
    </div>
  );
}
