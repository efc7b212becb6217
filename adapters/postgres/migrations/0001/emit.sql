-- The rules here are those of the Rust `Entry`; a test holds the two together.

CREATE FUNCTION @schema@.refuse(field text, rule text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'the % %', field, rule USING ERRCODE = 'invalid_parameter_value';
END $$;

-- Each check returns its value, and lets NULL pass.
CREATE FUNCTION @schema@.checked_length(field text, value text, most integer) RETURNS text
LANGUAGE sql AS $$
    SELECT CASE WHEN octet_length(convert_to(value, 'UTF8')) > most
                THEN @schema@.refuse(field, format(
                    'is %s bytes, over the limit of %s; make it smaller',
                    octet_length(convert_to(value, 'UTF8')), most))
                ELSE value END
$$;

CREATE FUNCTION @schema@.checked_text(field text, value text) RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN @schema@.checked_length(field, value, 256) = ''
                THEN @schema@.refuse(field, 'must not be empty')
                WHEN value COLLATE "C" ~ E'[\\x01-\\x1f\\x7f-\\x9f]'
                THEN @schema@.refuse(field, 'must not hold a line break or other control character')
                ELSE value END
$$;

CREATE FUNCTION @schema@.checked_id(field text, value text, most integer) RETURNS text
LANGUAGE sql AS $$
    SELECT CASE WHEN @schema@.checked_length(field, value, most) = ''
                THEN @schema@.refuse(field, 'must not be empty')
                WHEN value COLLATE "C" ~ '[^A-Za-z0-9._:/-]'
                THEN @schema@.refuse(field, 'may hold only A-Z, a-z, 0-9 and . _ : / -')
                ELSE value END
$$;

CREATE FUNCTION @schema@.checked_time(field text, value timestamptz) RETURNS timestamptz
LANGUAGE sql AS $$
    SELECT CASE WHEN value <= '0001-01-01Z' OR value >= '9999-01-01Z'
                THEN @schema@.refuse(field, 'must be after 0001-01-01 and before 9999-01-01')::timestamptz
                ELSE value END
$$;

CREATE FUNCTION @schema@.checked_metadata(metadata jsonb) RETURNS json LANGUAGE plpgsql STRICT AS $$
DECLARE
    label record;
    keys  integer := 0;
    whole text := '';
BEGIN
    IF jsonb_typeof(metadata) <> 'object' THEN
        PERFORM @schema@.refuse('metadata', 'must be a JSON object of strings');
    END IF;
    FOR label IN SELECT * FROM jsonb_each(metadata) LOOP
        keys := keys + 1;
        IF keys > 64 THEN
            PERFORM @schema@.refuse('metadata', 'is over the limit of 64 keys; make it smaller');
        ELSIF jsonb_typeof(label.value) <> 'string' THEN
            PERFORM @schema@.refuse('metadata', 'must be a JSON object of strings');
        ELSIF label.key IN ('trace_id', 'traceparent', 'trace_state', 'tracestate', 'span_id',
                            'request_id', 'correlation_id', 'actor_id', 'subject_id', 'tenant_id',
                            'session_id') THEN
            PERFORM @schema@.refuse(format('metadata key `%s`', label.key),
                                    'is reserved; pass it as a named argument of emit()');
        END IF;
        whole := whole || @schema@.checked_length('metadata key', label.key, 256)
                       || @schema@.checked_length('metadata value', label.value #>> '{}', 4096);
    END LOOP;
    PERFORM @schema@.checked_length('metadata', whole, 65536);
    RETURN nullif(metadata, '{}')::json;
END $$;

-- Emits an event in the current transaction, and returns its id.
CREATE FUNCTION @schema@.emit(
    event_type     text,
    payload        json,
    aggregate_id   text DEFAULT NULL,
    aggregate_type text DEFAULT NULL,
    topic          text DEFAULT NULL,
    id             text DEFAULT NULL,
    version        integer DEFAULT NULL,
    metadata       jsonb DEFAULT NULL,
    occurred_at    timestamptz DEFAULT NULL,
    created_at     timestamptz DEFAULT NULL,
    actor_id       text DEFAULT NULL,
    subject_id     text DEFAULT NULL,
    tenant_id      text DEFAULT NULL,
    session_id     text DEFAULT NULL,
    traceparent    text DEFAULT NULL,
    request_id     text DEFAULT NULL,
    correlation_id text DEFAULT NULL,
    deliver_at     timestamptz DEFAULT NULL
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    built_at      timestamptz := clock_timestamp();
    principal     json;
    observability json;
    done          text;
BEGIN
    IF event_type IS NULL THEN
        PERFORM @schema@.refuse('event type', 'must not be NULL');
    ELSIF payload IS NULL OR json_typeof(payload) = 'null' THEN
        PERFORM @schema@.refuse('payload', 'must not be `null`; for an event without data, send `{}`');
    ELSIF version < 1 THEN
        PERFORM @schema@.refuse('version', 'must be from 1 to 2147483647');
    END IF;

    IF num_nonnulls(actor_id, subject_id, tenant_id, session_id) > 0 THEN
        principal := json_strip_nulls(json_build_object(
            'actorId', @schema@.checked_text('actor_id', coalesce(actor_id, subject_id)),
            'subjectId', @schema@.checked_text('subject_id', subject_id),
            'tenantId', @schema@.checked_text('tenant_id', tenant_id),
            'sessionId', @schema@.checked_text('session_id', session_id)));
    END IF;
    -- No write fails over its trace: a malformed one is left out.
    IF traceparent COLLATE "C" !~ '^(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}$' THEN
        traceparent := NULL;
    END IF;
    IF num_nonnulls(traceparent, request_id, correlation_id) > 0 THEN
        observability := json_strip_nulls(json_build_object(
            'traceId', substr(traceparent, 4, 32),
            'traceParent', traceparent,
            'requestId', @schema@.checked_id('request_id', request_id, 256),
            'correlationId', @schema@.checked_id('correlation_id', correlation_id, 256)));
    END IF;

    -- A version 7 UUID, as in Rust.
    id := coalesce(@schema@.checked_id('id', id, 255),
                   'evt-' || lpad(to_hex((extract(epoch FROM built_at) * 1000)::bigint), 12, '0')
                          || '7' || right(replace(gen_random_uuid()::text, '-', ''), 19));
    -- An assignment, unlike PERFORM, runs without starting the executor.
    done := @schema@.append(
        id,
        @schema@.checked_id('event type', event_type, 255),
        coalesce(@schema@.checked_id('topic', topic, 255), event_type),
        @schema@.checked_text('aggregate_id', aggregate_id),
        @schema@.checked_id('aggregate type', aggregate_type, 256),
        @schema@.checked_metadata(metadata),
        principal,
        observability,
        @schema@.checked_time('occurred-at time', coalesce(occurred_at, built_at)),
        @schema@.checked_time('created-at time', coalesce(created_at, built_at)),
        coalesce(version, 1),
        convert_to(@schema@.checked_length('payload', payload::text, 1048576), 'UTF8'),
        NULL,
        @schema@.checked_time('deliver-at time', deliver_at),
        false);
    RETURN id;
END $$;
