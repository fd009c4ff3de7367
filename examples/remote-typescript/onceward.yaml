plugins:
  remote:
    agent:
      url: http://127.0.0.1:8480
      auth: {bearer: {env: AGENT_TOKEN}}
      actions:
        reports.order.fulfil:
          description: Take a customer's credits and deliver a report.
          fields:
            order: string
            customer: string
            credits: {type: integer, minimum: 1}
            report: string
          key: order
          scope: customer
          ordered: true
          steps:
            - name: debit
              timeout: 10
              settle: 2
              lookup: true
              check: true
              undo: {timeout: 10, settle: 2, lookup: true}
            - {name: deliver, timeout: 10, settle: 2, lookup: true}
