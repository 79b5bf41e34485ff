# Alert rules for qkdkem agents, scraped under the job name "qkdkem".
groups:
  - name: qkdkem
    rules:
      - alert: QkdkemAgentDown
        expr: up{job="qkdkem"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The agent does not answer, so QKD handshakes on its host fail.

      - alert: QkdkemKmeDown
        expr: qkdkem_kme_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The KME does not answer. Run qkdkem doctor.

      - alert: QkdkemLinkDown
        expr: qkdkem_link_up == 0 unless ignoring (peer) qkdkem_kme_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The KME answers, but not for this peer. Run qkdkem doctor.

      - alert: QkdkemBadKeys
        expr: |
          sum by (instance, peer, result) (
            qkdkem_key_exchanges_total{result=~"key_mismatch|key_repeated"}
            unless qkdkem_key_exchanges_total == qkdkem_key_exchanges_total offset 10m
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: Keys differ between the two KMEs, or a key or its ID came twice.

      - alert: QkdkemExchangesFailing
        expr: |
          sum by (instance) (rate(qkdkem_key_exchanges_total{result!="derived"}[5m]))
            > 0.05 * sum by (instance) (rate(qkdkem_key_exchanges_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of key exchanges fail. qkdkem status shows the causes.

      # A program that has fallen back to classical TLS fails nothing, so only this shows it. If a
      # peer is often quiet for longer, lengthen the hour or leave it out: {peer!="carol"}.
      #
      # A stranger can send an anonymous hello. So those count only where there are no others: for a
      # peer that has never signed or proved one, in the paper's groups or at a client flow's server.
      - alert: QkdkemPeerSilent
        expr: |
          qkdkem_peer_info
            unless on (instance, peer) increase(qkdkem_hellos_total{hello=~"signed|proved"}[1h]) > 0
            unless on (instance, peer) (
              increase(qkdkem_hellos_total{hello="anonymous"}[1h]) > 0
                and on (instance, peer) (
                  qkdkem_key_exchanges_total{result="derived", group!~"qkd_(x25519|p256|p384)mlkem.*"}
                    or qkdkem_key_exchanges_total{result="derived", flow="client", role="server"}
                )
                unless on (instance, peer) qkdkem_hellos_total{hello=~"signed|proved"} > 0
            )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No handshake in the last hour has shown that this peer uses QKD. Run qkdkem probe --strict. If it does, give it an admission key.

      # Expansion takes each key of a poor link as it is made. QkdkemExpandedKeyOverdue watches that.
      - alert: QkdkemKmeStockLow
        expr: |
          qkdkem_kme_stored_keys < 0.1 * qkdkem_kme_max_keys
            unless on (instance, peer) increase(qkdkem_key_exchanges_expanded_total[10m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The KME has under 10% of its store left. Reuse connections, or lower the budget.

      - alert: QkdkemKeysWasted
        expr: |
          increase(qkdkem_keys_expired_total[1h]) + increase(qkdkem_keys_lost_total[1h])
            > 20 + 0.2 * increase(qkdkem_keys_used_total[1h])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Many keys expire or are lost unused. The audit log shows which.

      - alert: QkdkemHandshakesSlow
        expr: histogram_quantile(0.9, rate(qkdkem_handshake_wait_seconds_bucket[10m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One handshake in ten waits over half a second for the KME.

      - alert: QkdkemCredentialExpiring
        expr: qkdkem_credential_expiry_timestamp_seconds{credential!="kme"} - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: A certificate of the KME link expires within 14 days. Replace its file, which the agent then takes up.

      - alert: QkdkemKmeCertificateExpiring
        expr: qkdkem_credential_expiry_timestamp_seconds{credential="kme"} - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The KME's own certificate expires within 14 days. Ask its operator to renew it.

      - alert: QkdkemReloadRefused
        expr: qkdkem_last_reload_successful == 0
        labels: {severity: warning}
        annotations:
          summary: The agent refused its new settings or credentials, and runs on the old ones. See its log.

      - alert: QkdkemAuditLogFailing
        expr: qkdkem_audit_ok == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The audit log cannot be written, or has lost lines. qkdkem status shows the cause.

      - alert: QkdkemLogLinesDropped
        expr: increase(qkdkem_log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Lines of the log or the audit log were dropped. Check the disk that they are on.

  # With max_age = "2m" and a scrape every 15 s, this fires about a minute before handshakes fail.
  - name: qkdkem-renewals
    interval: 15s
    rules:
      - alert: QkdkemExpandedKeyOverdue
        expr: qkdkem_expanded_key_overdue_ratio > 0.25
        labels: {severity: critical}
        annotations:
          summary: An expanded key is not being renewed, and handshakes will fail at its max_age. Run qkdkem doctor.

      # With the defaults, this fires over five minutes before traffic ends. A restarted agent forgets
      # a tunnel that does not report, so the rule looks back. One that was retired has the alert until
      # its peer is removed, or until a day after the agent's restart.
      - alert: QkdkemTunnelKeyOverdue
        expr: |
          time() > 0.75 * last_over_time(qkdkem_tunnel_key_due_timestamp_seconds[1d])
              + 0.25 * last_over_time(qkdkem_tunnel_key_expiry_timestamp_seconds[1d])
            and on (instance, peer) qkdkem_peer_info
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: A tunnel's key is not being renewed, and its traffic ends at --max-age. See the log of qkdkem wireguard.
