# For `promtool test rules`: each alert fires for the instance "bad", and not for "good".
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad",job="qkdkem"}', values: 0+0x90}
      - {series: 'up{instance="good",job="qkdkem"}', values: 1+0x90}
      - {series: 'qkdkem_kme_up{instance="bad"}', values: 0+0x90}
      - {series: 'qkdkem_kme_up{instance="good"}', values: 1+0x90}
      - {series: 'qkdkem_kme_up{instance="bad",kme="south"}', values: 0+0x90}
      - {series: 'qkdkem_kme_up{instance="bad",kme="north"}', values: 1+0x90}
      - {series: 'qkdkem_link_up{instance="bad",peer="bob"}', values: 0+0x90}
      - {series: 'qkdkem_link_up{instance="bad",kme="south",peer="carol"}', values: 0+0x90}
      - {series: 'qkdkem_link_up{instance="bad",kme="north",peer="dave"}', values: 0+0x90}
      - {series: 'qkdkem_link_up{instance="good",peer="bob"}', values: 1+0x90}
      - {series: 'qkdkem_audit_ok{instance="bad"}', values: 1+0x85 0+0x5}
      - {series: 'qkdkem_audit_ok{instance="good"}', values: 1+0x89 0}
      - {series: 'qkdkem_log_lines_dropped_total{instance="bad"}', values: 0+0x85 7+0x5}
      - {series: 'qkdkem_log_lines_dropped_total{instance="good"}', values: 7+0x90}
      - {series: 'qkdkem_key_exchanges_total{instance="bad",peer="bob",result="derived"}', values: 0+100x90}
      - {series: 'qkdkem_key_exchanges_total{instance="good",peer="bob",result="derived"}', values: 0+100x90}
      - {series: 'qkdkem_key_exchanges_total{instance="bad",peer="bob",result="budget"}', values: 0+10x90}
      - {series: 'qkdkem_key_exchanges_total{instance="good",peer="bob",result="budget"}', values: 0+1x90}
      - {series: 'qkdkem_key_exchanges_total{instance="bad",peer="bob",result="key_mismatch"}', values: _x85 1+0x5}
      - {series: 'qkdkem_key_exchanges_total{instance="good",peer="bob",result="key_mismatch"}', values: 1+0x90}
      - {series: 'qkdkem_kme_stored_keys{instance="bad"}', values: 9+0x90}
      - {series: 'qkdkem_kme_stored_keys{instance="good"}', values: 50+0x90}
      - {series: 'qkdkem_kme_max_keys{instance="bad"}', values: 100+0x90}
      - {series: 'qkdkem_kme_max_keys{instance="good"}', values: 100+0x90}
      - {series: 'qkdkem_keys_used_total{instance="bad"}', values: 0+100x90}
      - {series: 'qkdkem_keys_used_total{instance="good"}', values: 0+100x90}
      - {series: 'qkdkem_keys_expired_total{instance="bad"}', values: 0+15x90}
      - {series: 'qkdkem_keys_expired_total{instance="good"}', values: 0+1x90}
      - {series: 'qkdkem_keys_lost_total{instance="bad"}', values: 0+15x90}
      - {series: 'qkdkem_keys_lost_total{instance="good"}', values: 0+0x90}
      - {series: 'qkdkem_handshake_wait_seconds_bucket{instance="bad",le="0.5"}', values: 0+50x90}
      - {series: 'qkdkem_handshake_wait_seconds_bucket{instance="good",le="0.5"}', values: 0+99x90}
      - {series: 'qkdkem_handshake_wait_seconds_bucket{instance="bad",le="1"}', values: 0+100x90}
      - {series: 'qkdkem_handshake_wait_seconds_bucket{instance="good",le="1"}', values: 0+100x90}
      - {series: 'qkdkem_handshake_wait_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x90}
      - {series: 'qkdkem_handshake_wait_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x90}
      - {series: 'qkdkem_credential_expiry_timestamp_seconds{instance="bad"}', values: 86400+0x90}
      - {series: 'qkdkem_credential_expiry_timestamp_seconds{instance="good"}', values: 8640000+0x90}
      - {series: 'qkdkem_credential_expiry_timestamp_seconds{instance="bad",credential="kme"}', values: 86400+0x90}
      - {series: 'qkdkem_credential_expiry_timestamp_seconds{instance="good",credential="kme"}', values: 8640000+0x90}
      - {series: 'qkdkem_last_reload_successful{instance="bad"}', values: 0+0x90}
      - {series: 'qkdkem_last_reload_successful{instance="good"}', values: 1+0x90}
    alert_rule_test:
      - alertname: QkdkemAgentDown
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, job: qkdkem}
            exp_annotations:
              summary: The agent does not answer, so QKD handshakes on its host fail.
      - alertname: QkdkemKmeDown
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: The KME does not answer. Run qkdkem doctor.
          - exp_labels: {instance: bad, severity: critical, kme: south}
            exp_annotations:
              summary: The KME does not answer. Run qkdkem doctor.
      - alertname: QkdkemLinkDown
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, kme: north, peer: dave}
            exp_annotations:
              summary: The KME answers, but not for this peer. Run qkdkem doctor.
      - alertname: QkdkemBadKeys
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical, peer: bob, result: key_mismatch}
            exp_annotations:
              summary: Keys differ between the two KMEs, or a key or its ID came twice.
      - alertname: QkdkemExchangesFailing
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Over 5% of key exchanges fail. qkdkem status shows the causes.
      - alertname: QkdkemKmeStockLow
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The KME has under 10% of its store left. Reuse connections, or lower the budget.
      - alertname: QkdkemKeysWasted
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Many keys expire or are lost unused. The audit log shows which.
      - alertname: QkdkemHandshakesSlow
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: One handshake in ten waits over half a second for the KME.
      - alertname: QkdkemCredentialExpiring
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: A certificate of the KME link expires within 14 days. Replace its file, which the agent then takes up.
      - alertname: QkdkemKmeCertificateExpiring
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, credential: kme}
            exp_annotations:
              summary: The KME's own certificate expires within 14 days. Ask its operator to renew it.
      - alertname: QkdkemReloadRefused
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: The agent refused its new settings or credentials, and runs on the old ones. See its log.
      - alertname: QkdkemAuditLogFailing
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: The audit log cannot be written, or has lost lines. qkdkem status shows the cause.
      - alertname: QkdkemLogLinesDropped
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Lines of the log or the audit log were dropped. Check the disk that they are on.
  # One peer is busy, one has stopped, one has never had a key, and one is no longer listed.
  - interval: 1m
    input_series:
      - {series: 'qkdkem_peer_info{instance="hub",peer="signs"}', values: 1+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="signs",hello="signed"}', values: 0+1x90}
      - {series: 'qkdkem_peer_info{instance="hub",peer="proves"}', values: 1+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="proves",hello="proved"}', values: 0+1x90}
      - {series: 'qkdkem_peer_info{instance="hub",peer="stopped"}', values: 1+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="stopped",hello="proved"}', values: 0+1x10 10+0x79}
      - {series: 'qkdkem_peer_info{instance="hub",peer="never"}', values: 1+0x90}
      - {series: 'qkdkem_peer_info{instance="hub",peer="imitated"}', values: 1+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="imitated",hello="proved"}', values: 0+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="imitated",hello="anonymous"}', values: 0+1x90}
      - {series: 'qkdkem_key_exchanges_total{instance="hub",peer="imitated",group="qkd_x25519mlkem768",flow="server",role="server",result="derived"}', values: 0+1x90}
      - {series: 'qkdkem_keys_used_total{instance="hub",peer="imitated"}', values: 0+1x90}
      - {series: 'qkdkem_peer_info{instance="hub",peer="imitated-in-paper"}', values: 1+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="imitated-in-paper",hello="proved"}', values: 0+1x10 10+0x79}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="imitated-in-paper",hello="anonymous"}', values: 0+1x90}
      - {series: 'qkdkem_key_exchanges_total{instance="hub",peer="imitated-in-paper",group="qkd_mlkem768",flow="server",role="server",result="derived"}', values: 0+1x90}
      - {series: 'qkdkem_peer_info{instance="hub",peer="paper"}', values: 1+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="paper",hello="proved"}', values: 0+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="paper",hello="anonymous"}', values: 0+1x90}
      - {series: 'qkdkem_key_exchanges_total{instance="hub",peer="paper",group="qkd_mlkem768",flow="server",role="server",result="derived"}', values: 0+1x90}
      - {series: 'qkdkem_peer_info{instance="hub",peer="paper-stopped"}', values: 1+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="paper-stopped",hello="anonymous"}', values: 0+1x10 10+0x79}
      - {series: 'qkdkem_key_exchanges_total{instance="hub",peer="paper-stopped",group="qkd_mlkem768",flow="server",role="server",result="derived"}', values: 0+1x10 10+0x79}
      - {series: 'qkdkem_peer_info{instance="hub",peer="client-flow"}', values: 1+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="client-flow",hello="anonymous"}', values: 0+1x90}
      - {series: 'qkdkem_key_exchanges_total{instance="hub",peer="client-flow",group="qkd_x25519mlkem768",flow="client",role="server",result="derived"}', values: 0+1x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="removed",hello="proved"}', values: 5+0x90}
    alert_rule_test:
      - alertname: QkdkemPeerSilent
        eval_time: 90m
        exp_alerts:
          - exp_labels: {instance: hub, severity: warning, peer: stopped}
            exp_annotations: &silent
              summary: No handshake in the last hour has shown that this peer uses QKD. Run qkdkem probe --strict. If it does, give it an admission key.
          - exp_labels: {instance: hub, severity: warning, peer: never}
            exp_annotations: *silent
          - exp_labels: {instance: hub, severity: warning, peer: imitated}
            exp_annotations: *silent
          - exp_labels: {instance: hub, severity: warning, peer: imitated-in-paper}
            exp_annotations: *silent
          - exp_labels: {instance: hub, severity: warning, peer: paper-stopped}
            exp_annotations: *silent
  # With max_age = "2m", one link stops at 0 s, and one makes a key in 20 s.
  - interval: 15s
    input_series:
      - {series: 'qkdkem_expanded_key_overdue_ratio{instance="hub",peer="stopped"}', values: 0 0.118+0.126x6 0}
      - {series: 'qkdkem_expanded_key_overdue_ratio{instance="hub",peer="poor"}', values: 0 0.118 0.076 0.034 0.16 0.118 0.076 0.034 0.16}
    alert_rule_test:
      - alertname: QkdkemExpandedKeyOverdue
        eval_time: 30s
      - alertname: QkdkemExpandedKeyOverdue
        eval_time: 45s
        exp_alerts: &overdue
          - exp_labels: {instance: hub, severity: critical, peer: stopped}
            exp_annotations:
              summary: An expanded key is not being renewed, and handshakes will fail at its max_age. Run qkdkem doctor.
      - alertname: QkdkemExpandedKeyOverdue
        eval_time: 60s
        exp_alerts: *overdue
  # One key has served all along, from a store that is empty. That is neither silence nor a shortage.
  - interval: 1m
    input_series:
      - {series: 'qkdkem_peer_info{instance="hub",peer="bob"}', values: 1+0x90}
      - {series: 'qkdkem_keys_used_total{instance="hub",peer="bob"}', values: 0+0x90}
      - {series: 'qkdkem_hellos_total{instance="hub",peer="bob",hello="proved"}', values: 0+100x90}
      - {series: 'qkdkem_key_exchanges_expanded_total{instance="hub",peer="bob"}', values: 0+100x90}
      - {series: 'qkdkem_kme_stored_keys{instance="hub",peer="bob"}', values: 0+0x90}
      - {series: 'qkdkem_kme_max_keys{instance="hub",peer="bob"}', values: 100+0x90}
    alert_rule_test:
      - {alertname: QkdkemPeerSilent, eval_time: 90m}
      - {alertname: QkdkemKmeStockLow, eval_time: 90m}
  # With the defaults and a key from 0 s. One tunnel goes on, one stops, and one is restarted.
  - interval: 15s
    input_series:
      - {series: 'qkdkem_peer_info{instance="hub",peer="bob"}', values: 1+0x60}
      - {series: 'qkdkem_tunnel_key_due_timestamp_seconds{instance="hub",peer="bob",tunnel="sound"}', values: 120x7 240x7 360x7 480x7 600x7 720x7}
      - {series: 'qkdkem_tunnel_key_expiry_timestamp_seconds{instance="hub",peer="bob",tunnel="sound"}', values: 600x7 720x7 840x7 960x7 1080x7 1200x7}
      - {series: 'qkdkem_tunnel_key_due_timestamp_seconds{instance="hub",peer="bob",tunnel="stopped"}', values: 120x39 0x20}
      - {series: 'qkdkem_tunnel_key_expiry_timestamp_seconds{instance="hub",peer="bob",tunnel="stopped"}', values: 600x39 0x20}
      - {series: 'qkdkem_tunnel_key_due_timestamp_seconds{instance="hub",peer="bob",tunnel="restarted"}', values: 900x15 0 900x40}
      - {series: 'qkdkem_tunnel_key_expiry_timestamp_seconds{instance="hub",peer="bob",tunnel="restarted"}', values: 999x15 0 999x40}
      - {series: 'qkdkem_tunnel_key_due_timestamp_seconds{instance="hub",peer="removed",tunnel="wg0"}', values: 0x60}
      - {series: 'qkdkem_tunnel_key_expiry_timestamp_seconds{instance="hub",peer="removed",tunnel="wg0"}', values: 0x60}
    alert_rule_test:
      - {alertname: QkdkemTunnelKeyOverdue, eval_time: 240s}
      - alertname: QkdkemTunnelKeyOverdue
        eval_time: 285s
        exp_alerts: &tunnel
          - exp_labels: {instance: hub, severity: critical, peer: bob, tunnel: stopped}
            exp_annotations:
              summary: A tunnel's key is not being renewed, and its traffic ends at --max-age. See the log of qkdkem wireguard.
      - {alertname: QkdkemTunnelKeyOverdue, eval_time: 660s, exp_alerts: *tunnel}
  # The host restarts, and the tunnel's unit does not come up again.
  - interval: 15s
    input_series:
      - {series: 'qkdkem_peer_info{instance="hub",peer="bob"}', values: 1+0x240}
      - {series: 'qkdkem_tunnel_key_due_timestamp_seconds{instance="hub",peer="bob",tunnel="stopped"}', values: 120x3 stale}
      - {series: 'qkdkem_tunnel_key_expiry_timestamp_seconds{instance="hub",peer="bob",tunnel="stopped"}', values: 600x3 stale}
    alert_rule_test:
      - {alertname: QkdkemTunnelKeyOverdue, eval_time: 285s, exp_alerts: *tunnel}
      - {alertname: QkdkemTunnelKeyOverdue, eval_time: 1h, exp_alerts: *tunnel}
