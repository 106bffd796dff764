SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA batchmill;
CREATE VIEW batchmill.batch_summary AS
SELECT
    NULL::text COLLATE pg_catalog."C" AS batch_id,
    NULL::text AS name,
    NULL::text AS model,
    NULL::integer AS priority,
    NULL::bigint AS total,
    NULL::bigint AS queued,
    NULL::bigint AS running,
    NULL::bigint AS succeeded,
    NULL::bigint AS failed,
    NULL::bigint AS cancelled,
    NULL::bigint AS expired,
    NULL::bigint AS prompt_tokens,
    NULL::bigint AS cached_tokens,
    NULL::bigint AS completion_tokens,
    NULL::bigint AS reasoning_tokens,
    NULL::bigint AS finish_stop,
    NULL::bigint AS finish_length,
    NULL::timestamp with time zone AS created_at,
    NULL::timestamp with time zone AS finished_at;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE batchmill.batches (
    id text NOT NULL COLLATE pg_catalog."C",
    name text,
    key text,
    created_at timestamp with time zone NOT NULL,
    staged_until timestamp with time zone,
    layout text
);
CREATE TABLE batchmill.batchmill_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE batchmill.checkpoints (
    job_id text NOT NULL COLLATE pg_catalog."C",
    choice_index integer NOT NULL,
    token_start bigint NOT NULL,
    text_end bigint NOT NULL,
    prompt_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cached_tokens bigint DEFAULT '0'::bigint NOT NULL,
    token_ids bytea NOT NULL,
    text bytea NOT NULL,
    reasoning bytea,
    reasoning_tokens bigint DEFAULT '0'::bigint NOT NULL,
    held_back bigint DEFAULT '0'::bigint NOT NULL,
    scores bytea,
    finish_reason text,
    stop_cause text
);
CREATE TABLE batchmill.choices (
    job_id text NOT NULL COLLATE pg_catalog."C",
    choice_index integer NOT NULL,
    finish_reason text,
    stop_cause text,
    prompt_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cached_tokens bigint DEFAULT '0'::bigint NOT NULL,
    completion_tokens bigint DEFAULT '0'::bigint NOT NULL,
    reasoning_tokens bigint DEFAULT '0'::bigint NOT NULL,
    seed bigint NOT NULL,
    text text NOT NULL,
    exact_text bytea,
    reasoning text,
    logprobs text,
    token_ids bytea NOT NULL,
    exact_reasoning bytea,
    held_back bigint DEFAULT '0'::bigint NOT NULL,
    scores bytea
);
CREATE TABLE batchmill.completion_counter (
    id integer NOT NULL,
    last bigint NOT NULL
);
CREATE TABLE batchmill.completions (
    job_id text NOT NULL COLLATE pg_catalog."C",
    number bigint NOT NULL,
    batch_id text COLLATE pg_catalog."C",
    size bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE batchmill.inputs (
    job_id text NOT NULL COLLATE pg_catalog."C",
    "position" bigint,
    custom_id text,
    endpoint text NOT NULL,
    seed bigint NOT NULL,
    metadata text,
    prompt text,
    body text NOT NULL,
    schema_key text,
    cells text
);
CREATE TABLE batchmill.jobs (
    id text NOT NULL COLLATE pg_catalog."C",
    lane_id integer NOT NULL,
    sort_key bytea NOT NULL,
    status text NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    strikes integer DEFAULT 0 NOT NULL,
    worker text,
    model_fingerprint text,
    error_code text,
    error text,
    created_at timestamp with time zone NOT NULL,
    started_at timestamp with time zone,
    finished_at timestamp with time zone,
    deadline timestamp with time zone,
    stopping text,
    progressed boolean DEFAULT false NOT NULL,
    restarts integer DEFAULT 0 NOT NULL,
    budget bigint,
    size bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE batchmill.lanes (
    id integer NOT NULL,
    batch_id text COLLATE pg_catalog."C",
    model text NOT NULL,
    priority integer NOT NULL,
    queued bigint DEFAULT '0'::bigint NOT NULL,
    running bigint DEFAULT '0'::bigint NOT NULL,
    succeeded bigint DEFAULT '0'::bigint NOT NULL,
    failed bigint DEFAULT '0'::bigint NOT NULL,
    cancelled bigint DEFAULT '0'::bigint NOT NULL,
    expired bigint DEFAULT '0'::bigint NOT NULL,
    prompt_tokens bigint DEFAULT '0'::bigint NOT NULL,
    cached_tokens bigint DEFAULT '0'::bigint NOT NULL,
    completion_tokens bigint DEFAULT '0'::bigint NOT NULL,
    reasoning_tokens bigint DEFAULT '0'::bigint NOT NULL,
    finish_stop bigint DEFAULT '0'::bigint NOT NULL,
    finish_length bigint DEFAULT '0'::bigint NOT NULL,
    private boolean DEFAULT false NOT NULL,
    closed_until timestamp with time zone
);
CREATE SEQUENCE batchmill.lanes_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE batchmill.lanes_id_seq OWNED BY batchmill.lanes.id;
CREATE TABLE batchmill.receipts (
    key text NOT NULL,
    digest text NOT NULL,
    job_id text COLLATE pg_catalog."C",
    batch_id text COLLATE pg_catalog."C"
);
CREATE VIEW batchmill.requests AS
 SELECT j.id AS job_id,
    l.batch_id,
    i.custom_id,
    i."position",
    i.prompt,
    (i.body)::jsonb AS body
   FROM (((batchmill.jobs j
     JOIN batchmill.inputs i ON ((i.job_id = j.id)))
     JOIN batchmill.lanes l ON ((l.id = j.lane_id)))
     LEFT JOIN batchmill.batches b ON ((b.id = l.batch_id)))
  WHERE (b.staged_until IS NULL);
CREATE VIEW batchmill.results AS
 SELECT j.id AS job_id,
    l.batch_id,
    i.custom_id,
    COALESCE(c.choice_index, 0) AS choice_index,
    l.model,
    j.model_fingerprint,
    j.status,
    c.text,
    c.reasoning,
    c.finish_reason,
    c.stop_cause,
    COALESCE(c.prompt_tokens, (0)::bigint) AS prompt_tokens,
    COALESCE(c.cached_tokens, (0)::bigint) AS cached_tokens,
    COALESCE(c.completion_tokens, (0)::bigint) AS completion_tokens,
    COALESCE(c.reasoning_tokens, (0)::bigint) AS reasoning_tokens,
    (c.logprobs)::jsonb AS logprobs,
    COALESCE(c.seed, i.seed) AS seed,
    j.error,
    j.attempts,
    j.worker,
    j.created_at,
    j.started_at,
    j.finished_at,
    (i.metadata)::jsonb AS metadata,
    j.restarts,
    j.error_code
   FROM ((((batchmill.jobs j
     JOIN batchmill.inputs i ON ((i.job_id = j.id)))
     JOIN batchmill.lanes l ON ((l.id = j.lane_id)))
     LEFT JOIN batchmill.batches b ON ((b.id = l.batch_id)))
     LEFT JOIN batchmill.choices c ON ((c.job_id = j.id)))
  WHERE (b.staged_until IS NULL);
CREATE TABLE batchmill.workers (
    id text NOT NULL,
    model text NOT NULL,
    model_fingerprint text NOT NULL,
    batch_id text COLLATE pg_catalog."C",
    host text NOT NULL,
    device text NOT NULL,
    last_seen_at timestamp with time zone NOT NULL,
    lease_expires_at timestamp with time zone NOT NULL,
    joined_at timestamp with time zone,
    process text DEFAULT 'unknown'::text NOT NULL,
    parallel bigint DEFAULT '0'::bigint NOT NULL,
    capacity bigint DEFAULT '0'::bigint NOT NULL,
    held bigint DEFAULT '0'::bigint NOT NULL,
    kv_used bigint DEFAULT '0'::bigint NOT NULL,
    kv_size bigint DEFAULT '0'::bigint NOT NULL,
    tokens_per_second double precision DEFAULT '0'::double precision NOT NULL
);
ALTER TABLE ONLY batchmill.lanes ALTER COLUMN id SET DEFAULT nextval('batchmill.lanes_id_seq'::regclass);
INSERT INTO batchmill.batches VALUES ('batch_06638ff81b033f858c26', 'finished', NULL, '2026-12-26 21:17:34.25883+00', NULL, '{"columns":{"custom_id":"null","prompt":"string"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO batchmill.batches VALUES ('batch_06638ff8273248714792', 'table', NULL, '2026-12-26 21:17:35.057121+00', NULL, '{"columns":{"id":"string","text":"string","place":"string"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO batchmill.batches VALUES ('batch_06638ff86ab516ffe0c2', 'local', 'run:f9c95f34397c5495a712df11c42eb304b0e75c9d9989d650e33e968a1a4b6dc7', '2026-12-26 21:17:39.482008+00', NULL, '{"columns":{"prompt":"string","seed":"integer","logit_bias":"string","max_tokens":"integer"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO batchmill.batches VALUES ('batch_06638ff87cda802b4f14', 'checkpointed', NULL, '2026-12-26 21:17:40.670608+00', NULL, '{"columns":{"custom_id":"null","prompt":"string"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO batchmill.batches VALUES ('batch_06638ff89ea1f767f5e2', 'queued', NULL, '2026-12-26 21:17:42.8841+00', NULL, '{"columns":{"custom_id":"null","prompt":"string"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO batchmill.batchmill_version VALUES ('0004');
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff86ab516ffe0c2_000000000', 0, 0, 1, 21, 0, '\x7c000000', '\x78', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff86ab516ffe0c2_000000000', 0, 1, 2, 21, 0, '\x7b000000', '\x77', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff86ab516ffe0c2_000000000', 0, 2, 3, 21, 0, '\x7d000000', '\x79', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff86ab516ffe0c2_000000000', 0, 3, 4, 21, 0, '\x7d000000', '\x79', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff86ab516ffe0c2_000000000', 0, 4, 5, 21, 0, '\x7b000000', '\x77', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff86ab516ffe0c2_000000000', 0, 5, 6, 21, 0, '\x7e000000', '\x7a', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff86ab516ffe0c2_000000000', 0, 6, 7, 21, 0, '\x7d000000', '\x79', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000000', 0, 0, 1, 2, 0, '\x7c000000', '\x78', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000000', 0, 1, 2, 2, 0, '\x7b000000', '\x77', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000001', 0, 0, 1, 2, 1, '\x7c000000', '\x78', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000000', 0, 2, 3, 2, 0, '\x7d000000', '\x79', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000001', 0, 1, 2, 2, 1, '\x7c000000', '\x78', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000000', 0, 3, 4, 2, 0, '\x7d000000', '\x79', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000001', 0, 2, 3, 2, 1, '\x7d000000', '\x79', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000000', 0, 4, 5, 2, 0, '\x7b000000', '\x77', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000001', 0, 3, 4, 2, 1, '\x7e000000', '\x7a', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000000', 0, 5, 6, 2, 0, '\x7e000000', '\x7a', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.checkpoints VALUES ('job_06638ff87cda802b4f14_000000001', 0, 4, 5, 2, 1, '\x7b000000', '\x77', NULL, 0, 0, '\x', NULL, NULL);
INSERT INTO batchmill.choices VALUES ('job_06638ff81b033f858c26_000000000', 0, 'length', 'max_tokens', 2, 0, 60, 0, 1, 'xwyywzywxzxyxwzzxwyzwzzzwzyxxzwyxwxxxxxzzyyzwyyyzwyxzyzxyyzx', NULL, NULL, NULL, '\x7c0000007b0000007d0000007d0000007b0000007e0000007d0000007b0000007c0000007e0000007c0000007d0000007c0000007b0000007e0000007e0000007c0000007b0000007d0000007e0000007b0000007e0000007e0000007e0000007b0000007e0000007d0000007c0000007c0000007e0000007b0000007d0000007c0000007b0000007c0000007c0000007c0000007c0000007c0000007e0000007e0000007d0000007d0000007e0000007b0000007d0000007d0000007d0000007e0000007b0000007d0000007c0000007e0000007d0000007e0000007c0000007d0000007d0000007e0000007c000000', NULL, 0, '\x');
INSERT INTO batchmill.choices VALUES ('job_06638ff81b033f858c26_000000001', 0, 'length', 'max_tokens', 2, 1, 60, 0, 2, 'xxyzwyywyzywwwzyzxwzxwwyzwzwxxxzzyzyyyywyxxxyxxywxwxyxzwwwxw', NULL, NULL, NULL, '\x7c0000007c0000007d0000007e0000007b0000007d0000007d0000007b0000007d0000007e0000007d0000007b0000007b0000007b0000007e0000007d0000007e0000007c0000007b0000007e0000007c0000007b0000007b0000007d0000007e0000007b0000007e0000007b0000007c0000007c0000007c0000007e0000007e0000007d0000007e0000007d0000007d0000007d0000007d0000007b0000007d0000007c0000007c0000007c0000007d0000007c0000007c0000007d0000007b0000007c0000007b0000007c0000007d0000007c0000007e0000007b0000007b0000007b0000007c0000007b000000', NULL, 0, '\x');
INSERT INTO batchmill.choices VALUES ('job_06638ff8273248714792_000000000', 0, 'stop', 'end_token', 39, 0, 2, 0, 8990926117907640, 'a', NULL, NULL, NULL, '\x6500000001000000', NULL, 0, '\x');
INSERT INTO batchmill.choices VALUES ('job_06638ff8273248714792_000000001', 0, 'stop', 'end_token', 38, 12, 2, 0, 8501736890624486, 'a', NULL, NULL, NULL, '\x6500000001000000', NULL, 0, '\x');
INSERT INTO batchmill.choices VALUES ('job_06638ff83e8481e90357', 0, 'stop', 'end_token', 21, 6, 2, 0, 3, 'a', NULL, NULL, '{"content":[{"token":"a","logprob":-7.815970093361102e-14,"bytes":[97],"top_logprobs":[]}],"refusal":null}', '\x6500000001000000', NULL, 0, '\x0000b0a90000b0a9');
INSERT INTO batchmill.choices VALUES ('job_06638ff83e8481e90357', 1, 'stop', 'end_token', 0, 0, 2, 0, 709048915033891, 'a', NULL, NULL, '{"content":[{"token":"a","logprob":-7.815970093361102e-14,"bytes":[97],"top_logprobs":[]}],"refusal":null}', '\x6500000001000000', NULL, 0, '\x0000b0a90000b0a9');
INSERT INTO batchmill.completion_counter VALUES (1, 6);
INSERT INTO batchmill.completions VALUES ('job_06638ff81b033f858c26_000000000', 1, 'batch_06638ff81b033f858c26', 175);
INSERT INTO batchmill.completions VALUES ('job_06638ff81b033f858c26_000000001', 2, 'batch_06638ff81b033f858c26', 175);
INSERT INTO batchmill.completions VALUES ('job_06638ff8273248714792_000000002', 3, 'batch_06638ff8273248714792', 44);
INSERT INTO batchmill.completions VALUES ('job_06638ff8273248714792_000000000', 4, 'batch_06638ff8273248714792', 146);
INSERT INTO batchmill.completions VALUES ('job_06638ff8273248714792_000000001', 5, 'batch_06638ff8273248714792', 138);
INSERT INTO batchmill.completions VALUES ('job_06638ff83e8481e90357', 6, NULL, 317);
INSERT INTO batchmill.inputs VALUES ('job_06638ff81b033f858c26_000000000', 0, NULL, 'completion', 1, NULL, 'Go', '{"prompt":"Go","model":"m","max_tokens":60,"seed":1,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}', NULL, NULL);
INSERT INTO batchmill.inputs VALUES ('job_06638ff81b033f858c26_000000001', 1, NULL, 'completion', 2, NULL, 'Go', '{"prompt":"Go","model":"m","max_tokens":60,"seed":2,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}', NULL, NULL);
INSERT INTO batchmill.inputs VALUES ('job_06638ff8273248714792_000000000', 0, 'r1', 'chat', 8990926117907640, '{"text":"Slow but tasty","place":"Oslo"}', 'Rate: Slow but tasty', '{"messages":[{"role":"user","content":"Rate: Slow but tasty"}],"model":"m","temperature":0.0}', NULL, '{"id": "r1"}');
INSERT INTO batchmill.inputs VALUES ('job_06638ff8273248714792_000000001', 1, 'r2', 'chat', 8501736890624486, '{"text":"Très bon 中","place":"Lyon"}', 'Rate: Très bon 中', '{"messages":[{"role":"user","content":"Rate: Très bon 中"}],"model":"m","temperature":0.0}', NULL, '{"id": "r2"}');
INSERT INTO batchmill.inputs VALUES ('job_06638ff8273248714792_000000002', 2, 'r3', 'chat', 0, NULL, NULL, '{}', NULL, '{"id": "r3", "text": "too", "place": "many"}');
INSERT INTO batchmill.inputs VALUES ('job_06638ff83e8481e90357', NULL, NULL, 'chat', 3, NULL, 'Hi', '{"messages":[{"role":"user","content":"Hi"}],"model":"m","max_tokens":2,"n":2,"seed":3,"logprobs":true}', NULL, NULL);
INSERT INTO batchmill.inputs VALUES ('job_06638ff86ab516ffe0c2_000000000', 0, '1', 'chat', 1, NULL, 'Go', '{"messages":[{"role":"user","content":"Go"}],"model":"m","max_tokens":60,"seed":1,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}', NULL, '{"prompt": "Go", "seed": 1, "logit_bias": {"123": 100, "124": 100, "125": 100, "126": 100}, "max_tokens": 60}');
INSERT INTO batchmill.inputs VALUES ('job_06638ff87cda802b4f14_000000000', 0, NULL, 'completion', 1, NULL, 'Go', '{"prompt":"Go","model":"m","max_tokens":60,"seed":1,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}', NULL, NULL);
INSERT INTO batchmill.inputs VALUES ('job_06638ff87cda802b4f14_000000001', 1, NULL, 'completion', 2, NULL, 'Go', '{"prompt":"Go","model":"m","max_tokens":60,"seed":2,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}', NULL, NULL);
INSERT INTO batchmill.inputs VALUES ('job_06638ff89ea1f767f5e2_000000000', 0, NULL, 'completion', 1, NULL, 'Go', '{"prompt":"Go","model":"m","max_tokens":60,"seed":1,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}', NULL, NULL);
INSERT INTO batchmill.inputs VALUES ('job_06638ff89ea1f767f5e2_000000001', 1, NULL, 'completion', 2, NULL, 'Go', '{"prompt":"Go","model":"m","max_tokens":60,"seed":2,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}', NULL, NULL);
INSERT INTO batchmill.jobs VALUES ('job_06638ff81b033f858c26_000000000', 1, '\xffb7f4', 'succeeded', 1, 0, 'host-4698-24520b', 'fp_6cfd057e32cbd559', NULL, NULL, '2026-12-26 21:17:34.26528+00', '2026-12-26 21:17:34.292892+00', '2026-12-26 21:17:34.337083+00', NULL, NULL, false, 0, NULL, 115);
INSERT INTO batchmill.jobs VALUES ('job_06638ff81b033f858c26_000000001', 1, '\xffb7f4', 'succeeded', 1, 0, 'host-4698-24520b', 'fp_6cfd057e32cbd559', NULL, NULL, '2026-12-26 21:17:34.26528+00', '2026-12-26 21:17:34.292892+00', '2026-12-26 21:17:34.351878+00', NULL, NULL, false, 0, NULL, 115);
INSERT INTO batchmill.jobs VALUES ('job_06638ff8273248714792_000000002', 2, '\x', 'failed', 0, 0, NULL, NULL, 'invalid_input', 'line 4: has 4 cells where the header has 3; a cell that holds '','' or a line break needs quotes around it', '2026-12-26 21:17:35.062694+00', NULL, '2026-12-26 21:17:35.062694+00', NULL, NULL, false, 0, NULL, 46);
INSERT INTO batchmill.jobs VALUES ('job_06638ff8273248714792_000000000', 2, '\xf3cbc75a80f60a', 'succeeded', 1, 0, 'host-4698-24520b', 'fp_6cfd057e32cbd559', NULL, NULL, '2026-12-26 21:17:35.062694+00', '2026-12-26 21:17:35.11004+00', '2026-12-26 21:17:35.125114+00', NULL, NULL, false, 0, NULL, 145);
INSERT INTO batchmill.jobs VALUES ('job_06638ff8273248714792_000000001', 2, '\xf34ae1b509c79c', 'succeeded', 1, 0, 'host-4698-24520b', 'fp_6cfd057e32cbd559', NULL, NULL, '2026-12-26 21:17:35.062694+00', '2026-12-26 21:17:35.11004+00', '2026-12-26 21:17:35.125114+00', NULL, NULL, false, 0, NULL, 137);
INSERT INTO batchmill.jobs VALUES ('job_06638ff83e8481e90357', 3, '\x', 'succeeded', 1, 0, 'host-4698-24520b', 'fp_6cfd057e32cbd559', NULL, NULL, '2026-12-26 21:17:36.591057+00', '2026-12-26 21:17:36.605983+00', '2026-12-26 21:17:36.618325+00', NULL, NULL, false, 0, NULL, 103);
INSERT INTO batchmill.jobs VALUES ('job_06638ff86ab516ffe0c2_000000000', 4, '\xff4b40', 'queued', 1, 0, NULL, 'fp_6cfd057e32cbd559', NULL, NULL, '2026-12-26 21:17:39.489017+00', '2026-12-26 21:17:39.579096+00', NULL, NULL, NULL, true, 0, NULL, 254);
INSERT INTO batchmill.jobs VALUES ('job_06638ff87cda802b4f14_000000000', 5, '\xffb7f4', 'running', 1, 0, 'host-4764-2c9c26', 'fp_6cfd057e32cbd559', NULL, NULL, '2026-12-26 21:17:40.675189+00', '2026-12-26 21:17:42.122911+00', NULL, NULL, NULL, true, 0, NULL, 115);
INSERT INTO batchmill.jobs VALUES ('job_06638ff87cda802b4f14_000000001', 5, '\xffb7f4', 'running', 1, 0, 'host-4764-2c9c26', 'fp_6cfd057e32cbd559', NULL, NULL, '2026-12-26 21:17:40.675189+00', '2026-12-26 21:17:42.122911+00', NULL, NULL, NULL, true, 0, NULL, 115);
INSERT INTO batchmill.jobs VALUES ('job_06638ff89ea1f767f5e2_000000000', 6, '\xffb7f4', 'queued', 0, 0, NULL, NULL, NULL, NULL, '2026-12-26 21:17:42.888109+00', NULL, NULL, NULL, NULL, false, 0, NULL, 115);
INSERT INTO batchmill.jobs VALUES ('job_06638ff89ea1f767f5e2_000000001', 6, '\xffb7f4', 'queued', 0, 0, NULL, NULL, NULL, NULL, '2026-12-26 21:17:42.888109+00', NULL, NULL, NULL, NULL, false, 0, NULL, 115);
INSERT INTO batchmill.lanes VALUES (1, 'batch_06638ff81b033f858c26', 'm', 0, 0, 0, 2, 0, 0, 0, 4, 1, 120, 0, 0, 2, false, NULL);
INSERT INTO batchmill.lanes VALUES (2, 'batch_06638ff8273248714792', 'm', 0, 0, 0, 2, 1, 0, 0, 77, 12, 4, 0, 2, 0, false, NULL);
INSERT INTO batchmill.lanes VALUES (3, NULL, 'm', 0, 0, 0, 1, 0, 0, 0, 21, 6, 4, 0, 2, 0, false, NULL);
INSERT INTO batchmill.lanes VALUES (4, 'batch_06638ff86ab516ffe0c2', 'm', 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, true, NULL);
INSERT INTO batchmill.lanes VALUES (5, 'batch_06638ff87cda802b4f14', 'm', 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, false, NULL);
INSERT INTO batchmill.lanes VALUES (6, 'batch_06638ff89ea1f767f5e2', 'm', 5, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, false, NULL);
INSERT INTO batchmill.receipts VALUES ('t', '5cb7dc8393eab47015361bd530a9a10e871e99e4342269d9fc263e04da1be427', NULL, 'batch_06638ff8273248714792');
INSERT INTO batchmill.workers VALUES ('host-4764-2c9c26', 'm', 'fp_6cfd057e32cbd559', NULL, 'host', 'CPU', '2026-12-26 21:17:42.501948+00', '2026-12-26 21:17:42.501948+00', '2026-12-26 21:17:42.090833+00', 'elsewhere', 64, 97, 2, 6, 65536, 10.627614541964965);
SELECT pg_catalog.setval('batchmill.lanes_id_seq', 6, true);
ALTER TABLE ONLY batchmill.batchmill_version
    ADD CONSTRAINT batchmill_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY batchmill.batches
    ADD CONSTRAINT pk_batches PRIMARY KEY (id);
ALTER TABLE ONLY batchmill.checkpoints
    ADD CONSTRAINT pk_checkpoints PRIMARY KEY (job_id, choice_index, token_start);
ALTER TABLE ONLY batchmill.choices
    ADD CONSTRAINT pk_choices PRIMARY KEY (job_id, choice_index);
ALTER TABLE ONLY batchmill.completion_counter
    ADD CONSTRAINT pk_completion_counter PRIMARY KEY (id);
ALTER TABLE ONLY batchmill.completions
    ADD CONSTRAINT pk_completions PRIMARY KEY (job_id);
ALTER TABLE ONLY batchmill.inputs
    ADD CONSTRAINT pk_inputs PRIMARY KEY (job_id);
ALTER TABLE ONLY batchmill.jobs
    ADD CONSTRAINT pk_jobs PRIMARY KEY (id);
ALTER TABLE ONLY batchmill.lanes
    ADD CONSTRAINT pk_lanes PRIMARY KEY (id);
ALTER TABLE ONLY batchmill.receipts
    ADD CONSTRAINT pk_receipts PRIMARY KEY (key);
ALTER TABLE ONLY batchmill.workers
    ADD CONSTRAINT pk_workers PRIMARY KEY (id);
ALTER TABLE ONLY batchmill.batches
    ADD CONSTRAINT uq_batches_key UNIQUE (key);
ALTER TABLE ONLY batchmill.batches
    ADD CONSTRAINT uq_batches_name UNIQUE (name);
ALTER TABLE ONLY batchmill.completions
    ADD CONSTRAINT uq_completions_number UNIQUE (number);
ALTER TABLE ONLY batchmill.receipts
    ADD CONSTRAINT uq_receipts_batch_id UNIQUE (batch_id);
ALTER TABLE ONLY batchmill.receipts
    ADD CONSTRAINT uq_receipts_job_id UNIQUE (job_id);
CREATE INDEX ix_batches_staged ON batchmill.batches USING btree (staged_until) WHERE (staged_until IS NOT NULL);
CREATE INDEX ix_completions_batch ON batchmill.completions USING btree (batch_id, number);
CREATE INDEX ix_jobs_deadline ON batchmill.jobs USING btree (deadline) WHERE ((deadline IS NOT NULL) AND (finished_at IS NULL));
CREATE INDEX ix_jobs_lane ON batchmill.jobs USING btree (lane_id);
CREATE INDEX ix_jobs_queued ON batchmill.jobs USING btree (lane_id, sort_key, id) WHERE (status = 'queued'::text);
CREATE INDEX ix_jobs_running ON batchmill.jobs USING btree (worker) WHERE (status = 'running'::text);
CREATE INDEX ix_lanes_batch ON batchmill.lanes USING btree (batch_id);
CREATE UNIQUE INDEX ix_lanes_shared ON batchmill.lanes USING btree (model, priority) WHERE (batch_id IS NULL);
CREATE INDEX ix_lanes_waiting ON batchmill.lanes USING btree (model) WHERE (queued > 0);
CREATE OR REPLACE VIEW batchmill.batch_summary AS
 SELECT b.id AS batch_id,
    b.name,
    string_agg(l.model, ', '::text) AS model,
    max(l.priority) AS priority,
    (COALESCE(sum((((((l.queued + l.running) + l.succeeded) + l.failed) + l.cancelled) + l.expired)), (0)::numeric))::bigint AS total,
    (COALESCE(sum(l.queued), (0)::numeric))::bigint AS queued,
    (COALESCE(sum(l.running), (0)::numeric))::bigint AS running,
    (COALESCE(sum(l.succeeded), (0)::numeric))::bigint AS succeeded,
    (COALESCE(sum(l.failed), (0)::numeric))::bigint AS failed,
    (COALESCE(sum(l.cancelled), (0)::numeric))::bigint AS cancelled,
    (COALESCE(sum(l.expired), (0)::numeric))::bigint AS expired,
    (COALESCE(sum(l.prompt_tokens), (0)::numeric))::bigint AS prompt_tokens,
    (COALESCE(sum(l.cached_tokens), (0)::numeric))::bigint AS cached_tokens,
    (COALESCE(sum(l.completion_tokens), (0)::numeric))::bigint AS completion_tokens,
    (COALESCE(sum(l.reasoning_tokens), (0)::numeric))::bigint AS reasoning_tokens,
    (COALESCE(sum(l.finish_stop), (0)::numeric))::bigint AS finish_stop,
    (COALESCE(sum(l.finish_length), (0)::numeric))::bigint AS finish_length,
    b.created_at,
        CASE
            WHEN (sum((l.queued + l.running)) = (0)::numeric) THEN ( SELECT j.finished_at
               FROM (batchmill.completions c
                 JOIN batchmill.jobs j ON ((j.id = c.job_id)))
              WHERE (c.batch_id = b.id)
              ORDER BY c.number DESC
             LIMIT 1)
            ELSE NULL::timestamp with time zone
        END AS finished_at
   FROM (batchmill.batches b
     LEFT JOIN batchmill.lanes l ON ((l.batch_id = b.id)))
  WHERE (b.staged_until IS NULL)
  GROUP BY b.id;
ALTER TABLE ONLY batchmill.checkpoints
    ADD CONSTRAINT fk_checkpoints_job_id FOREIGN KEY (job_id) REFERENCES batchmill.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY batchmill.choices
    ADD CONSTRAINT fk_choices_job_id FOREIGN KEY (job_id) REFERENCES batchmill.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY batchmill.completions
    ADD CONSTRAINT fk_completions_job_id FOREIGN KEY (job_id) REFERENCES batchmill.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY batchmill.inputs
    ADD CONSTRAINT fk_inputs_job_id FOREIGN KEY (job_id) REFERENCES batchmill.jobs(id) ON DELETE CASCADE;
ALTER TABLE ONLY batchmill.jobs
    ADD CONSTRAINT fk_jobs_lane_id FOREIGN KEY (lane_id) REFERENCES batchmill.lanes(id);
ALTER TABLE ONLY batchmill.lanes
    ADD CONSTRAINT fk_lanes_batch_id FOREIGN KEY (batch_id) REFERENCES batchmill.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY batchmill.receipts
    ADD CONSTRAINT fk_receipts_batch_id FOREIGN KEY (batch_id) REFERENCES batchmill.batches(id) ON DELETE CASCADE;
ALTER TABLE ONLY batchmill.receipts
    ADD CONSTRAINT fk_receipts_job_id FOREIGN KEY (job_id) REFERENCES batchmill.jobs(id) ON DELETE CASCADE;
