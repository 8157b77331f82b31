/** The attention tab: the texts, the choice of head and token, and the global model beside a client's. */

import { useState } from "preact/hooks";
import { range } from "../format";
import { Await, Card, Choice, Empty } from "../parts";
import type { Scene } from "../scene";
import { useAnswer } from "../server";
import type { Answers, Part } from "../types";
import { TextForm, type Texts } from "../views/trial";
import { AllHeads, type Head, OneHead } from "./heads";
import { Vectors } from "./vectors";

const PARTS: Record<string, string> = { encoder: "Encoder", decoder: "Decoder", cross: "Decoder to encoder" };
const SECOND: Record<string, string> = { seq2seq: "Output (by default, the model's own)", lm: "Continuation" };

interface Props {
  scene: Scene;
  texts: Texts;
  found: Answers["attention"];
}

function Views({ scene: { run, client, modelVersion: version }, texts, found }: Props) {
  const [place, setPlace] = useState({ part: 0, layer: 0, head: 0, token: -1 });
  const [compared, setCompared] = useState<string>();
  const part = found.parts[place.part] as Part;
  const head: Head = { part, layer: Math.min(place.layer, part.layers - 1), head: place.head, token: place.token };
  const given = { run: run.name, ...texts };
  const isCompared = client !== undefined && compared === client.name;
  const own = useAnswer("attention", isCompared ? { ...given, client: compared } : null, { version });
  const vectors = useAnswer("vectors", { ...given, place: [place.part, head.layer, head.head] }, { version });
  const move = (changes: Partial<typeof place>) => setPlace({ ...place, ...changes });
  const onToken = (token: number) => move({ token: token === place.token ? -1 : token });
  const numbered = (count: number) => range(count).map((at): [number, string] => [at, `${at + 1}`]);
  const token = Math.max(place.token, 0);
  return (
    <div class="views">
      <div class="wide row start">
        {found.parts.length > 1 && (
          <Choice
            label="Part"
            value={place.part}
            options={found.parts.map(({ name }, at) => [at, PARTS[name] ?? name])}
            onChange={(value) => move({ part: Number(value), head: 0, token: -1 })}
          />
        )}
        <Choice
          label="Layer"
          value={head.layer}
          options={numbered(part.layers)}
          onChange={(at) => move({ layer: Number(at) })}
        />
        <Choice
          label="Head"
          value={head.head}
          options={numbered(part.heads)}
          onChange={(at) => move({ head: Number(at) })}
        />
        <Choice
          label="Token"
          value={place.token}
          options={[[-1, "All"], ...part.from.map((name, at): [number, string] => [at, name])]}
          onChange={(at) => move({ token: Number(at) })}
        />
        {found.cut_at && <span class="hint">Cut to {found.cut_at} tokens.</span>}
      </div>
      <Card
        title="Global model"
        hint={`${found.title}. A token on the left attends to those on the right; a strong line is a large weight.`}
      >
        <OneHead name="Attention of the global model" {...{ ...head, onToken }} />
      </Card>
      <Card
        title="A client's model"
        hint={`${(!own.isLoading && own.answer?.title) || "Its personal model, or its model after a round's own steps"}. Lines that differ show what its rows changed.`}
      >
        {isCompared ? (
          <Await asked={own} doing={`Training the round again at ${compared}`} isSlow>
            {({ parts }) => (
              <OneHead
                name="Attention of a client's model"
                {...{ ...head, onToken }}
                part={parts[place.part] as Part}
              />
            )}
          </Await>
        ) : (
          <Empty>
            {client ? (
              <button type="button" onClick={() => setCompared(client.name)}>
                Compare with {client.name}
              </button>
            ) : (
              "Choose a client above."
            )}
          </Empty>
        )}
      </Card>
      <Card
        title="All heads"
        hint="Each cell is one head of the global model, drawn as above with its strongest lines. Click one to choose it."
        isWide
      >
        <AllHeads {...head} onHead={(layer, head) => move({ layer, head })} />
      </Card>
      <Card
        title="Query and keys"
        hint={`How “${part.from[token]}” chooses: its query meets each token's key, value by value. A row of q × k sums to q · k, which sets the weight. Green is positive and brown negative.`}
        isWide
      >
        <Await asked={vectors} doing="Running the model" isSlow>
          {(answer) => <Vectors {...{ ...head, token }} vectors={answer} />}
        </Await>
      </Card>
    </div>
  );
}

export function AttentionViews({ scene }: { scene: Scene }) {
  const { run, modelVersion: version } = scene;
  const [typed, setTyped] = useState<Texts>();
  const opening = useAnswer("opening", { run: run.name });
  const start = opening.answer && { text: opening.answer.text, second: opening.answer.second };
  const texts = typed ?? start;
  const asked = useAnswer("attention", texts ? { run: run.name, ...texts } : null, { version });
  const cosine = opening.answer?.cosine;
  const origin =
    cosine === undefined
      ? "a held-out row"
      : `the two held-out sentences whose tags are most alike (cosine ${cosine.toFixed(2)})`;
  return (
    <>
      <Card title="Texts" hint={`The views start on ${origin}. Type any others.`} isWide>
        <TextForm
          key={start?.text}
          start={start}
          second={SECOND[run.task] ?? "Second text"}
          action="Show attention"
          onSubmit={setTyped}
        />
      </Card>
      <div class="wide">
        {texts ? (
          <Await asked={asked} doing="Running the model">
            {(found) => (
              <Views key={JSON.stringify(found.parts.map(({ from, to }) => [from, to]))} {...{ scene, texts, found }} />
            )}
          </Await>
        ) : (
          <Await asked={opening} doing="Reading the rows">
            {() => null}
          </Await>
        )}
      </div>
    </>
  );
}
