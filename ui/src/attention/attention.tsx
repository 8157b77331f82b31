/** The attention tab: the texts, the choice of head and token, and the global model beside a client's. */

import { useState } from "preact/hooks";
import { range } from "../format";
import { Await, Card, Choice, Empty } from "../parts";
import type { RunSelection } from "../selection";
import { useQuery } from "../server";
import type { Part, Responses } from "../types";
import { TextForm, type Texts } from "../views/predict";
import { AllHeads, type Head, OneHead } from "./heads";
import { Vectors } from "./vectors";

const PARTS: Record<string, string> = { encoder: "Encoder", decoder: "Decoder", cross: "Decoder to encoder" };
const SECOND: Record<string, string> = { seq2seq: "Output (by default, the model's own)", lm: "Continuation" };

interface Props {
  selection: RunSelection;
  texts: Texts;
  attention: Responses["attention"];
}

function Views({ selection: { run, client, modelVersion: version }, texts, attention }: Props) {
  const [focus, setFocus] = useState({ part: 0, layer: 0, head: 0, token: -1 });
  const [compared, setCompared] = useState<string>();
  const part = attention.parts[focus.part] as Part;
  const head: Head = { part, layer: Math.min(focus.layer, part.layers - 1), head: focus.head, token: focus.token };
  const given = { run: run.name, ...texts };
  const isCompared = client !== undefined && compared === client.name;
  const clientAttention = useQuery("attention", isCompared ? { ...given, client: compared } : null, { version });
  const vectors = useQuery("vectors", { ...given, place: [focus.part, head.layer, head.head] }, { version });
  const move = (changes: Partial<typeof focus>) => setFocus({ ...focus, ...changes });
  const onToken = (token: number) => move({ token: token === focus.token ? -1 : token });
  const numbered = (count: number) => range(count).map((index): [number, string] => [index, `${index + 1}`]);
  const token = Math.max(focus.token, 0);
  return (
    <div class="views">
      <div class="wide row start">
        {attention.parts.length > 1 && (
          <Choice
            label="Part"
            value={focus.part}
            options={attention.parts.map(({ name }, index) => [index, PARTS[name] ?? name])}
            onChange={(value) => move({ part: Number(value), head: 0, token: -1 })}
          />
        )}
        <Choice
          label="Layer"
          value={head.layer}
          options={numbered(part.layers)}
          onChange={(index) => move({ layer: Number(index) })}
        />
        <Choice
          label="Head"
          value={head.head}
          options={numbered(part.heads)}
          onChange={(index) => move({ head: Number(index) })}
        />
        <Choice
          label="Token"
          value={focus.token}
          options={[[-1, "All"], ...part.from.map((name, index): [number, string] => [index, name])]}
          onChange={(index) => move({ token: Number(index) })}
        />
        {attention.cut_at && <span class="hint">Truncated to {attention.cut_at} tokens.</span>}
      </div>
      <Card
        title="Global model"
        hint={`${attention.title}. A token on the left attends to those on the right; a strong line is a large weight.`}
      >
        <OneHead name="Attention of the global model" {...{ ...head, onToken }} />
      </Card>
      <Card
        title="A client's model"
        hint={`${(!clientAttention.isLoading && clientAttention.response?.title) || "Its personal model, or its local model after a round's training"}. Lines that differ show what its rows changed.`}
      >
        {isCompared ? (
          <Await query={clientAttention} loadingText={`Replaying the round at ${compared}`} isSlow>
            {({ parts }) => (
              <OneHead
                name="Attention of a client's model"
                {...{ ...head, onToken }}
                part={parts[focus.part] as Part}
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
        <Await query={vectors} loadingText="Running the model" isSlow>
          {(response) => <Vectors {...{ ...head, token }} vectors={response} />}
        </Await>
      </Card>
    </div>
  );
}

export function AttentionViews({ selection }: { selection: RunSelection }) {
  const { run, modelVersion: version } = selection;
  const [typed, setTyped] = useState<Texts>();
  const examples = useQuery("example_texts", { run: run.name });
  const start = examples.response && { text: examples.response.text, second: examples.response.second };
  const texts = typed ?? start;
  const query = useQuery("attention", texts ? { run: run.name, ...texts } : null, { version });
  const cosine = examples.response?.cosine;
  const origin =
    cosine === undefined
      ? "a held-out row"
      : `the two held-out sentences whose tags are most similar (cosine ${cosine.toFixed(2)})`;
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
          <Await query={query} loadingText="Running the model">
            {(attention) => (
              <Views
                key={JSON.stringify(attention.parts.map(({ from, to }) => [from, to]))}
                {...{ selection, texts, attention }}
              />
            )}
          </Await>
        ) : (
          <Await query={examples} loadingText="Reading the rows">
            {() => null}
          </Await>
        )}
      </div>
    </>
  );
}
