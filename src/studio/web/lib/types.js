// The shapes of the API's answers, for the type checker. docs/studio-api.md explains them.

/** @typedef {Record<string, string>} Settings */

/**
 * @typedef {object} Studio
 * @property {string} version
 * @property {number} max_upload_bytes
 * @property {number} cores
 * @property {number} memory_bytes
 * @property {number} free_disk_bytes
 * @property {string} hub
 * @property {"none" | "environment" | "studio"} hub_token
 */

/**
 * @typedef {object} Key
 * @property {string} name
 * @property {string} section
 * @property {string} type
 * @property {string} help
 * @property {string} default
 * @property {string} accepts
 * @property {string[]} choices
 * @property {string | null} [label]
 * @property {number | null} [common]
 * @property {string} [manual]
 */

/** @typedef {{path: string, bytes: number, modified: number}} DataFile */
/** @typedef {{columns: string[], rows: string[][], notes: string[]}} Table */
/** @typedef {Table & {places: string[], total: number, has_more: boolean}} FoundRows */
/** @typedef {{on_hub: boolean, subsets: string[], subset: string | null, splits: string[]}} Offer */
/** @typedef {{name: string, title: string, description: string, task: string, rows: number}} SampleSet */

/**
 * @typedef {object} SetSummary
 * @property {number} samples
 * @property {number} tokens
 * @property {number} trained_tokens
 * @property {number} longest
 * @property {{from: number, to: number, count: number}[]} lengths
 */

/**
 * @typedef {object} Sample
 * @property {number} index
 * @property {string | null} side
 * @property {string | number | null} label
 * @property {string | null} expected
 * @property {number} tokens
 * @property {number} trained_tokens
 * @property {{text: string, trained: boolean}[]} parts
 */

/**
 * @typedef {object} Finding
 * @property {string} text
 * @property {string} advice
 * @property {{prompt: string, versions: {answer: string, note: string, count: number, places: string[]}[]}[]} examples
 */

/**
 * @typedef {object} DataReport
 * @property {SetSummary} train
 * @property {{kind: string, text: string}[]} problems
 * @property {Finding[] | null} findings
 * @property {Sample[]} samples
 * @property {string[]} messages
 */

/**
 * @typedef {object} RunRequest
 * @property {string} [name]
 * @property {Settings} settings
 * @property {Record<string, string[]>} [grid]
 * @property {number | string} nproc
 * @property {number | string} replicas
 */

/** @typedef {{name: string, settings: Settings, command: string}} CheckedRun */
/** @typedef {{errors: Record<string, string>, runs?: CheckedRun[]}} Check */

/**
 * @typedef {object} Plan
 * @property {boolean} fits
 * @property {string} [obstacle]
 * @property {number | null} steps
 * @property {number | null} seconds
 * @property {boolean} [at_most]
 * @property {string} [unknown_time]
 * @property {number | null} [batch]
 * @property {number | null} [mean_tokens]
 * @property {number} peak_host_bytes
 * @property {number} peak_device_bytes
 * @property {number} memory_limit_bytes
 * @property {number} disk_bytes
 * @property {number} trained_parameters
 * @property {Settings} layout
 * @property {Record<string, number>} host_bytes
 * @property {Record<string, number>} device_bytes
 * @property {string[]} messages
 */

/**
 * @typedef {object} Model One of the catalogue, of this machine, or of a search.
 * @property {string} name
 * @property {string | null} licence
 * @property {string} [description]
 * @property {number | null} [parameters]
 * @property {number} [weight_bytes]
 * @property {boolean} [downloaded]
 * @property {boolean} [gated]
 * @property {string | null} [obstacle]
 */

/** @typedef {"queued" | "starting" | "running" | "stopping" | "stopped" | "failed" | "finished"} Status */

/**
 * @typedef {object} Run
 * @property {string} id
 * @property {string} name
 * @property {string} path
 * @property {Status} status
 * @property {string | null} error
 * @property {string | null} error_code
 * @property {string | null} error_cause
 * @property {string | null} activity
 * @property {number | null} queue_position
 * @property {"studio" | "command_line"} origin
 * @property {number} created
 * @property {string | null} model
 * @property {string | null} data
 * @property {string | null} method
 * @property {string | null} objective
 * @property {number | null} nproc
 * @property {number | null} replicas
 * @property {number | null} step
 * @property {number | null} steps
 * @property {number | null} seconds
 * @property {number | null} seconds_left
 * @property {number | null} loss
 * @property {number | null} validation_loss
 * @property {number | null} reward
 * @property {number | null} validation_reward
 * @property {number | null} tokens_per_second
 * @property {boolean} has_weights
 * @property {boolean} can_chat
 */

/** @typedef {Run & {settings: Settings, resolved: Settings | null, command: string, scores: Record<string, number> | null}} RunDetails */

/** @typedef {{step: number[]} & Record<string, (number | null)[]>} Columns */
/** @typedef {{train: Columns, validation: Columns, memory: Columns}} Metrics */
/**
 * @typedef {object} RankUsage
 * @property {string | null} replica
 * @property {number} rank
 * @property {number[]} step
 * @property {(number | null)[]} peak_bytes
 * @property {(number | null)[]} [gpu_bytes]
 * @property {(number | null)[]} [gpu_busy]
 */
/** @typedef {{steps: number[], step: number | null, total: number}} StepPage */
/** @typedef {StepPage & {rows: Record<string, unknown>[]}} Predictions */

/**
 * @typedef {object} Completion
 * @property {string} completion
 * @property {number} tokens
 * @property {boolean} cut_off
 * @property {number | null} [reward]
 * @property {Record<string, number | null>} [rewards]
 * @property {number} [advantage]
 */

/** @typedef {{prompt: string | Message[], expected: string | null, completions: Completion[]}} Group */
/** @typedef {StepPage & {groups: Group[]}} Completions */

/**
 * @typedef {object} RunEvent
 * @property {string} event
 * @property {number} step
 * @property {string} [replica]
 * @property {string} [from]
 * @property {string} [reason]
 * @property {number} [bytes]
 * @property {number} [seconds]
 * @property {number} [ranks]
 * @property {number} [share]
 * @property {number} [went_on_after]
 */

/** @typedef {{name: string, alive: boolean, spans: [number, number][], events: RunEvent[]}} Replica */

/**
 * @typedef {object} TaskState
 * @property {"unavailable" | "absent" | "working" | "ready" | "failed"} status
 * @property {string | null} message
 * @property {string | null} code
 * @property {string | null} cause
 * @property {string[]} warnings
 * @property {{label: string, detail: string, fraction: number | null} | null} progress
 * @property {number | null} step
 */

/** @typedef {TaskState & {file: string | null, rows: Record<string, unknown>[]}} Labelling */
/** @typedef {TaskState & ExportedFile} Export */

/**
 * @typedef {object} ExportedFile
 * @property {string | null} dtype
 * @property {{here: string, downloaded: string} | null} [ollama]
 * @property {number | null} bytes
 * @property {string | null} path
 * @property {string | null} url
 */

/** @typedef {Record<"adapter" | "model" | "gguf" | "push", Export>} Exports */
/** @typedef {{role: string, content: string}} Message */

export {};
