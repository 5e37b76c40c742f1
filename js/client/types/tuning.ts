// What was timed on this device, and what was chosen.

export interface TuningCandidate {
  name: string;
  /** For a matvec, the threads that share a row. */
  lanes?: number;
  /** `"skipped"` if the budget did not reach it. One that was wrong or lost the device is not timed again. */
  check: "ok" | "skipped" | "wrong" | "refused" | "lost-device";
  ms?: number;
}

export interface TunedKernel {
  kernel: string;
  shape: string;
  candidates: TuningCandidate[];
  /** The index of the candidate that runs. */
  chosen: number | null;
}

/** Estimated from the times of the model's kernels. */
export interface EstimatedSpeed {
  decodeTokensPerSecond: number;
  prefillTokensPerSecond?: number;
}

export interface Tuning {
  adapter: string;
  /** Whether an earlier load measured the kernels. */
  isStored: boolean;
  /** How long this load tuned them for. */
  ms: number;
  /** How long the GPU takes to return a result. */
  readbackMs: number;
  /** With its readbacks. Absent if no kernel worked. */
  gpu?: EstimatedSpeed;
  /** These two are present if `"auto"` compared the back ends. */
  cpu?: EstimatedSpeed;
  faster?: "cpu" | "webgpu";
  kernels: TunedKernel[];
}
