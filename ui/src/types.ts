/** The server's responses, as `src/fedloom/web/` writes them. */

/** Little-endian fp32, row by row, in base64. */
export type EncodedArray = string;
export type Values = Record<string, string | boolean | string[]>;
export type Scores = Record<string, number | null>;

export interface Entry {
  name: string;
  status: string;
  stamp?: string;
  task?: string;
  clients?: number;
  round?: number;
  rounds?: number;
  score?: string | null;
  error?: string;
  log?: string[];
  can_stop?: boolean;
  values?: Values | null;
}

export type ConfusionCell = [truth: number, predicted: number, rows: number];

export type Test = Scores & {
  rows: number;
  is_noised?: boolean;
  intervals: Record<string, [number, number]>;
  confusion?: number[][] | null;
  confusion_cells?: ConfusionCell[];
  classes?: Record<string, { precision: number; recall: number }>;
};

export interface Client {
  name: string;
  role: string;
  rows: number;
  train_rows: number;
  val_rows: number;
  test_rows: number;
  train_labels: Record<string, number>;
  adjacent_tags?: number[][];
  label_distance: number | null;
  updates: { norm: number | null };
  test: Test | null;
  flags: { kind: "harmful" | "different"; reason: string }[];
}

export interface Round {
  round: number;
  train_loss: number | null;
  val: Scores | null;
  dropped: Record<string, string>;
  bytes_down: number;
  bytes_up: number;
  epsilon?: number;
}

export interface Cost {
  rounds: number;
  /** Both ways. It is null if they were those of a parent that is gone. */
  bytes: number | null;
}

export interface Candidate {
  model: string;
  status: string;
  reason: string;
  fit: number | null;
  cost: number | null;
}

export interface Comparison {
  method: "paired" | "unpaired";
  rows: number;
  scores: Record<
    string,
    { first: number; second: number; difference: number; interval: number[]; p_value: number | null }
  >;
  verdict: "better" | "worse" | "unclear";
  conclusion: string;
  notes: string[];
}

export interface Run {
  name: string;
  run: string;
  status: string;
  task: string;
  form: string;
  model: string;
  algorithm: string;
  labels: string[];
  tags: string[] | null;
  has_pair: boolean;
  has_model: boolean;
  parent: string | null;
  inherited: Cost | null;
  /** With what it inherited. */
  total: Cost;
  candidates: Candidate[];
  traffic: { bytes_up: number; bytes_down: number } | null;
  server_view: { each: string[]; sums: string[] } | null;
  quotable_splits: string[];
  /** A report has none. */
  actions: {
    /** Why each action is not allowed, or null if it is. */
    refusals: Record<
      "resume" | "more_rounds" | "fork" | "fork_without" | "fork_weights" | "client_model",
      string | null
    >;
    personal_attention: string[];
  };
  best_round: number | null;
  planned_rounds: number;
  test: Test | null;
  titles: Record<string, string>;
  val_scores: string[];
  test_scores: string[];
  rounds: Round[];
  clients: Client[];
  series: Record<string, EncodedArray>;
  words: Record<"quality" | "cost" | "absences" | "privacy" | "slope" | "curves", string[]>;
  withheld: Partial<Record<"updates" | "figures" | "data" | "rows" | "labels" | "scores" | "own_scores", string>>;
  next_steps: string[];
  final_bytes_down: number | null;
  notes: string[];
  settings: Record<string, unknown>;
  values: Values;
  command: string;
  baselines?: { pooled: Test | null; alone: { name: string; test: Test | null }[] };
  personal?: { clients: { name: string; global: Test | null; personal: Test | null }[] };
  privacy?: {
    epsilon: number | null;
    budget: number | null;
    secure: boolean;
    dedup: string;
    counted: Record<string, number>;
  };
  sites?: { name: string; connected: boolean; since: string | null; has_model: boolean; ignored: number }[];
  site?: { name: string };
  analysis: {
    slope?: { clients: { name: string; own_loss: number; test_loss_change: number }[] };
    mauve?: { clients: { name: string; test: number | null }[]; pairs: number[][] };
  };
}

export interface Updates {
  round: number;
  clients: number[];
  layers: string[];
  layer_norms: EncodedArray;
  points: EncodedArray;
  shown: number;
  groups: number[][];
  cosines: EncodedArray;
}

export interface Mistake {
  client: string | null;
  text: string;
  pair?: string;
  true?: string;
  said?: string;
  words?: [string, string, string][];
  score: number;
}

export interface Part {
  name: string;
  from: string[];
  to: string[];
  is_causal: boolean;
  layers: number;
  heads: number;
  weights: EncodedArray;
}

export interface Prediction {
  text: string;
  scores?: Record<string, number>;
  spans?: { start: number; end: number; type: string; score: number }[];
  output?: string;
  truncated?: boolean;
}

export interface Field {
  key: string;
  kind: "switch" | "list" | "choice" | "text";
  choices: string[];
  section: string;
  help: string;
  example: string | null;
}

export interface Fault {
  message: string;
  /** The keys of options, or "data", "columns" or "name". */
  fields: string[];
}

export type ColumnRole = "text" | "pair" | "label" | "target";
export type MapOption = "label_map" | "tag_map";
export type FileChoices = Partial<Record<ColumnRole, string> & Record<MapOption, Record<string, string>>>;

export interface FileColumns {
  path: string;
  role: "train" | "val" | "test";
  form: string | null;
  columns: string[];
  read: Partial<Record<ColumnRole, string | string[] | null>>;
  labels: string[];
  map_option: MapOption;
}

export interface PartitionPreview {
  task: string;
  splits: Record<"train" | "val" | "test", number>;
  labels: Record<string, number>;
  clients: (Pick<Client, "name" | "train_rows" | "val_rows" | "test_rows"> & {
    index: number;
    labels: Record<string, number>;
  })[];
  excluded: string[];
  /** The rows of every client, the excluded ones too. */
  sizes: number[];
  label_skew: number;
  notes: string[];
}

export interface StudyEntry {
  name: string;
  stamp: string;
  title: string;
  done: number;
  jobs: number;
}

export interface StudyTable {
  title: string;
  /** How many of the first columns are labels. */
  axes: number;
  /** The titles come first. */
  cells: string[][];
  runs: string[][];
  plot: string | null;
}

export interface Responses {
  runs: { folder: string; runs: Entry[]; studies: StudyEntry[] };
  study: Pick<StudyEntry, "title" | "done" | "jobs"> & {
    about: string;
    method: string;
    failed: { name: string; title: string; error: string }[];
    tables: StudyTable[];
  };
  run: Run;
  round: Updates;
  form: { fields: Field[]; files: { path: string; can_remove: boolean }[]; upload_limit: number };
  remove_upload: object;
  columns: { files: FileColumns[] };
  review: { faults: Fault[]; preview: PartitionPreview | null; data_stamp: string; command: string };
  compare: Comparison;
  start: { run: string };
  resume: object;
  stop: object;
  forget: object;
  report: { page: string };
  words: {
    width: number;
    lengths: number[];
    own_lengths: number[] | null;
    words: { word: string; client: string; own: number; overall: number }[];
  };
  mistakes: {
    split: string;
    rows: number;
    sample: number;
    mistakes: Mistake[];
    adjacent_tags?: Record<"true" | "said", number[][]>;
  };
  predict: Prediction;
  example_texts: { text: string; second: string; cosine?: number };
  attention: { title: string; parts: Part[]; cut_at: number | null };
  vectors: { width: number; queries: EncodedArray; keys: EncodedArray };
}
